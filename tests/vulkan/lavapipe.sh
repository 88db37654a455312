# Source this in bash to run Vulkan programs on lavapipe, Mesa's driver for the CPU, and to have
# the validation layers. It installs them from conda-forge under target/.
lavapipe=$(realpath -m "$(dirname "${BASH_SOURCE[0]}")/../../target/vulkan")
[ -x "$lavapipe/bin/glslang" ] || micromamba create --quiet --yes -c conda-forge -p "$lavapipe" \
  mesa-lavapipe=26.2 vulkan-validation-layers=1.4.341 libvulkan-loader glslang=16.6
# Only these two go on the search path: the folder's other libraries would replace the system's.
mkdir -p "$lavapipe/loader"
ln -sf "$lavapipe"/lib/{libvulkan.so.1,libVkLayer_khronos_validation.so} "$lavapipe/loader"
sed "s|\"libVkLayer|\"$lavapipe/lib/libVkLayer|" "$lavapipe"/share/vulkan/explicit_layer.d/*.json >"$lavapipe/loader/layer.json"
export LD_LIBRARY_PATH=$lavapipe/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export VK_DRIVER_FILES=$lavapipe/share/vulkan/icd.d VK_LAYER_PATH=$lavapipe/loader
export STOWMEM_REQUIRE_VULKAN=1
