# `cargo xtask package rpm` defines `release_version` and `files_root`, which holds the finished files.

# The libraries there stand in for AMD's and UCX's, and must not satisfy a package that needs those.
%global __provides_exclude_from ^/usr/lib64/weftline/
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: weftline
Version: %{release_version}
Release: 1
Summary: Messages and remote memory between processes
License: MIT OR Apache-2.0
Suggests: libfabric libibverbs librdmacm

%description
Weftline carries messages and remote memory accesses over shared memory,
RDMA, TCP and UDP. This package has the command, the shared library, the
UCX interface and the libfabric provider for MPI, and the network plug-in for
NCCL and RCCL.

%package devel
Summary: Development files for Weftline
Requires: weftline = %{version}-%{release}

%description devel
Weftline's headers, static library, pkg-config and CMake files, examples and
C reference.

%install
cp -a "%{files_root}/." "%{buildroot}"

%post -p /sbin/ldconfig

%postun -p /sbin/ldconfig

%files
%config(noreplace) /etc/weftline.conf
/usr/bin/weftline
/usr/lib64/libweftline.so.*
/usr/lib64/lib[nr]ccl-net-weftline.so
/usr/lib64/libfabric
/usr/lib64/weftline
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
/usr/share/man/man[15]/*
%dir /usr/share/doc/weftline
%doc /usr/share/doc/weftline/manual
%license /usr/share/doc/weftline/copyright
%license /usr/share/doc/weftline/LICENSE-*

%files devel
/usr/include/*.h
/usr/lib64/libweftline.a
/usr/lib64/libweftline.so
/usr/lib64/cmake
/usr/lib64/pkgconfig
/usr/share/man/man3/*
%doc /usr/share/doc/weftline/api
%doc /usr/share/doc/weftline/examples
