#!/bin/sh
# Runs pytest on an emulated Neoverse N1, with these arguments. Needs qemu-aarch64-static and micromamba.
set -eu
prefix=$PWD/.arm
if [ ! -e "$prefix/ready" ] || [ pyproject.toml -nt "$prefix/ready" ]; then
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --platform linux-aarch64 --channel conda-forge --no-pyc \
        python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
    .venv/bin/pip install --quiet --target "$prefix/lib/python3.11/site-packages" --upgrade --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        --only-binary :all: . hypothesis pandas pytest
    rm -r "$prefix"/lib/python3.11/site-packages/fastnn*  # the checkout is what is tested
    touch "$prefix/ready"
fi
PYTHONPATH=$PWD:$PWD/kernels NUMBA_CACHE_DIR=$prefix/cache LD_LIBRARY_PATH=$prefix/lib exec qemu-aarch64-static \
    -cpu neoverse-n1 -L "$prefix/aarch64-conda-linux-gnu/sysroot" "$prefix/bin/python3.11" -m pytest -p no:cacheprovider "$@"
