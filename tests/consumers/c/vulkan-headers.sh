# Source this in bash, with $root set to the checkout. It installs Vulkan's headers from conda-forge, in $vulkan_headers.
vulkan_headers=$root/target/vulkan-headers/include
[ -d "$vulkan_headers/vulkan" ] ||
  micromamba create --quiet --yes -c conda-forge --no-deps -p "$root/target/vulkan-headers" libvulkan-headers
