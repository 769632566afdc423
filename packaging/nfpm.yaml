# `make package` runs nfpm in the directory above a tree that `make install` filled.
name: lexfs
arch: ${ARCH}
version: ${VERSION}
section: utils
maintainer: The lexfs developers <lexfs@users.noreply.github.com>
homepage: https://github.com/lexfs/lexfs
description: |
  FUSE filesystem that turns a parallel job's scattered writes into large ones
  One daemon per node sends each byte to the node that owns that part of the
  file, which writes it in large aligned pieces. What lands is a plain file.
depends:
  - fuse3
contents:
  - src: usr
    dst: /usr
    type: tree
  - src: usr/share/lexfs/lexfs.env
    dst: /etc/lexfs/lexfs.env
    type: config|noreplace
