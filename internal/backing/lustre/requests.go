package lustre

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file serves the requests that lfs and programs make through the mount. An object is a path that leads
// to a file or directory of the backing.

// A Refusal is a request that Lustre would have taken and lexfs cannot honour. Its text says what to do instead.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Unwrap gives an errno that fails lfs, and that programs which copy attributes pass over.
func (Refusal) Unwrap() error { return unix.EOPNOTSUPP }

// Memory is the calling program's, from where the argument of its ioctl points.
type Memory interface {
	io.ReaderAt
	io.WriterAt
}

// UseFlags is the advice of most refusals.
const UseFlags = "give lexfs --stripe-count and --stripe-size instead, or run lfs outside the mount"

// Delay makes opens of name leave the file without a layout until done is called, as O_LOV_DELAY_CREATE does.
func (fs *FS) Delay(name string) (done func()) {
	fs.requested.Store(name, nil)
	return func() { fs.requested.Delete(name) }
}

// Supply gives the default layout to a file that was opened under Delay and is being written without one. It
// reports whether the write that failed with err is worth another try.
func (fs *FS) Supply(fd int, err error) bool {
	return fs != nil && errors.Is(err, unix.EBADF) && fs.kernel.Fsetxattr(fd, LayoutAttr, encode([]component{{end: endOfFile}}), 0) == nil
}

// GetByAttr is getxattr(2) of LayoutAttr.
func (fs *FS) GetByAttr(object string, into []byte) (int, error) {
	return fs.kernel.Getxattr(object, LayoutAttr, into)
}

// SetByAttr is setxattr(2) of LayoutAttr. Lustre reports success for a file that has a layout already, and
// changes nothing. Files get theirs early here, so that would hide a request that works outside the mount.
func (fs *FS) SetByAttr(object string, request []byte, flags int) error {
	return fs.change(object, request, func(fd int, isDir bool) error {
		had, absent := readLayout(fs.kernel, fd)
		want, unknown := parse(request)
		// A layout with objects is another file's, which cp or tar is copying with the other attributes.
		copied := unknown == nil && slices.ContainsFunc(want.components, func(c component) bool { return c.instantiated })
		if !isDir && absent == nil && !copied && (unknown != nil || had.mirrors != want.mirrors || !grants(had.components, want.components)) {
			return Refusal("the file has a layout already; remove the file first, or " + UseFlags)
		}
		return fs.kernel.Fsetxattr(fd, LayoutAttr, request, flags)
	})
}

// SetByIoctl is IoctlSetLayout, with the request at the start of memory.
func (fs *FS) SetByIoctl(object string, memory Memory) error {
	buf := make([]byte, maxLayout) // Lustre writes the new layout over the request
	size := 0
	for need := sizeV1; need > size; need = requestSize(buf) {
		if need > maxLayout {
			return unix.EOVERFLOW
		}
		if _, err := memory.ReadAt(buf[size:need], int64(size)); err != nil {
			return err
		}
		size = need
	}
	return fs.change(object, slices.Clone(buf[:size]), func(fd int, _ bool) error { return fs.kernel.Ioctl(fd, IoctlSetLayout, buf) })
}

// requestSize returns the length of a layout, given its first sizeV1 bytes.
func requestSize(b []byte) int {
	switch le.Uint32(b) {
	case magicV3:
		return sizeV3
	case magicSpecific:
		return sizeV3 + sizeObject*int(le.Uint16(b[28:]))
	case magicComposite, magicExtending:
		return int(le.Uint32(b[4:]))
	case magicForeign:
		return sizeForeign + int(le.Uint32(b[4:]))
	}
	return sizeV1
}

// change calls set with the object open, and makes sure that a directory's new files will get its new layout.
func (fs *FS) change(object string, request []byte, set func(fd int, isDir bool) error) error {
	fd, err := fs.kernel.Openat(unix.AT_FDCWD, object, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	st, err := fs.kernel.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE)
	if err != nil {
		return err
	}
	isDir := st.Mode&unix.S_IFMT == unix.S_IFDIR
	if err := set(fd, isDir); err != nil || !isDir {
		return err
	}
	s := fs.striping
	if s.keepsAll() {
		return nil
	}
	time.Sleep(defaultsLifetime)
	asked, err := parse(request)
	if len(request) == 0 || err == nil && slices.Equal(asked.components, []component{{end: endOfFile}}) {
		return nil // this removes the directory's layout
	}
	switch now, err := defaultLayout(fs.kernel, fd); {
	case err != nil || s.whyKeep(now, fs.root) != "":
		return nil
	case s.chosen():
		return Refusal("--stripe-count, --stripe-size and --stripe-pool override a directory's layout; run lexfs without them")
	}
	return Refusal("this is the filesystem's default layout, which lexfs replaces in new files; give lexfs --keep-striping")
}

// GetByIoctl is IoctlGetLayout and IoctlGetByName. It writes the layout to memory, and returns what it wrote.
// Under the first, memory may start with a plain layout's header, which says how much room there is.
func (fs *FS) GetByIoctl(object string, memory Memory, sized bool) ([]byte, error) {
	b := make([]byte, maxLayout)
	n, err := fs.GetByAttr(object, b)
	if err != nil {
		return nil, err
	}
	if b = b[:n]; sized {
		var header [sizeV1]byte
		if _, err := memory.ReadAt(header[:], 0); err != nil {
			return nil, err
		}
		if b, err = fit(b, header[:]); err != nil {
			return nil, err
		}
	}
	_, err = memory.WriteAt(b, 0)
	return b, err
}

// fit cuts a layout to the room that header implies. A caller that knows only plain layouts is told of the last
// component, which holds most of a large file.
func fit(b, header []byte) ([]byte, error) {
	if magic := le.Uint32(header); magic != magicV1 && magic != magicV3 {
		return b, nil
	}
	l, err := parse(b)
	if err != nil {
		return nil, Refusal(fmt.Sprintf("%v; run the program outside the mount", err))
	}
	if magic := le.Uint32(b); magic == magicComposite || magic == magicExtending {
		b = l.components[len(l.components)-1].appendBody(nil)
	}
	return b[:min(len(b), requestSize(header)+sizeObject*int(le.Uint16(header[28:])))], nil
}
