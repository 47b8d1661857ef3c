# shellcheck shell=bash
# build_siw.sh VERSION FOLDER builds siw.ko for Debian's kernel VERSION, in the current folder, and adds it to FOLDER.
set -euo pipefail
version=$1 series=${1%.*-*-*}
packages=("linux-source-$series" "linux-headers-$version" "linux-headers-${version%-*}-common" "linux-kbuild-$series")
apt-get download -q "${packages[@]}"
for package in ./*.deb; do dpkg-deb -x "$package" root; done
headers=$PWD/root/usr/src/linux-headers-$version
# They expect to be installed.
sed -i "s,/usr/src/,$PWD/root/usr/src/,g" "$headers/Makefile"
tar -xf "root/usr/src/linux-source-$series.tar.xz" --strip-components=4 "linux-source-$series/drivers/infiniband/sw/siw"
make -s -j2 -C "$headers" M="$PWD/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
cp siw/siw.ko "$2"
echo siw.ko >>"$2/order"
