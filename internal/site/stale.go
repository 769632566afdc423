package site

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Stale reports whether mountpoint is a FUSE mount whose daemon has died.
func Stale(mountpoint string) bool {
	// The kernel may answer stat from its cache, but never statfs.
	err := unix.Statfs(mountpoint, new(unix.Statfs_t))
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}
