// Package pagecache moves files into and out of this machine's page cache, with no privileges.
package pagecache

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Sync makes a file durable, or a directory and all under it.
func Sync(path string) error { return each(path, sync) }

// Evict drops a file, or all under a directory, from the cache. It syncs first, since the kernel keeps
// dirty pages.
func Evict(path string) error {
	return each(path, func(file *os.File) error {
		if err := sync(file); err != nil {
			return err
		}
		if err := unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
			return &os.PathError{Op: "fadvise", Path: file.Name(), Err: err}
		}
		return nil
	})
}

// Warm syncs a file, or all under a directory, and reads it into the cache.
func Warm(path string) error {
	return each(path, func(file *os.File) error {
		_, err := io.Copy(io.Discard, file)
		if errors.Is(err, unix.EISDIR) {
			err = nil
		}
		return errors.Join(err, sync(file))
	})
}

func sync(file *os.File) error {
	if err := file.Sync(); !errors.Is(err, unix.EINVAL) { // EINVAL: this filesystem has nothing to sync here
		return err
	}
	return nil
}

func each(root string, do func(*os.File) error) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() && !entry.Type().IsRegular() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(do(file), file.Close())
	})
}

// Stays reports whether most of a file is in memory, as it is on tmpfs even after Evict. It is false
// where the filesystem will not tell.
func Stays(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return false
	}
	sample, err := unix.Mmap(int(file.Fd()), 0, int(min(info.Size(), 1<<30)), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Munmap(sample) }()
	pages := make([]byte, (len(sample)+os.Getpagesize()-1)/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&sample[0])), uintptr(len(sample)), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		return false
	}
	resident := 0
	for _, page := range pages {
		resident += int(page & 1)
	}
	return resident > len(pages)/2
}
