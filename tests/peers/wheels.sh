# shellcheck shell=sh disable=SC2034
# Sourced: unpacks the peers' wheels into the current directory, once, and sets the flags for their headers.

# The CUDA major version must be the one the torch wheel was built for.
wheels="torch==2.11.0 librmm-cu12==25.2.0 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88"
cudart=libcudart.so.13

if [ "$(cat unpacked 2>/dev/null)" != "$wheels" ]; then
  # shellcheck disable=SC2086
  python3 -m pip download --quiet --no-deps --only-binary :all: --dest wheels $wheels
  python3 - <<'PY'
import glob, os, zipfile
wanted = ("torch/lib/libc10", "torch/include/c10/", "torch/include/torch/headeronly/",
          "librmm/include/", "nvidia/cu13/include/")
for wheel in glob.glob("wheels/*.whl"):
    with zipfile.ZipFile(wheel) as z:
        z.extractall(members=[name for name in z.namelist() if name.startswith(wanted)])
    os.remove(wheel)
os.rmdir("wheels")
PY
  echo "$wheels" > unpacked
fi

cuda="-isystem nvidia/cu13/include"
rmm="-isystem librmm/include -isystem librmm/include/rapids -isystem librmm/include/rapids/libcudacxx
     -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE -DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP
     -DFMT_HEADER_ONLY -DSPDLOG_FMT_EXTERNAL"
