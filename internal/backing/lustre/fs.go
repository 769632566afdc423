package lustre

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
)

// FS is a Lustre filesystem as one job uses it. A nil *FS is any other filesystem.
type FS struct {
	kernel   Kernel
	striping Striping
	root     *lov // the default of directories that have none of their own; nil if unreadable
	osts     int

	defaults       defaults
	requested      sync.Map // the names that programs are creating, and will ask a layout for
	noOverstriping atomic.Bool
	delayed        sync.RWMutex // shared while a descriptor may be open on a file with no layout
	warning        sync.Once
}

// Probe returns nil unless dir is on Lustre. It must run before the job mounts over dir.
func Probe(k Kernel, dir int, s Striping) *FS {
	var st unix.Statfs_t
	if k.Fstatfs(dir, &st) != nil || st.Type != SuperMagic {
		return nil
	}
	fs := &FS{kernel: k, striping: s, root: rootLayout(k, dir)}
	if fd, err := k.Openat(dir, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		if n, err := k.IoctlGetUint32(fd, getOSTCount); err == nil {
			fs.osts = int(n)
		}
		unix.Close(fd)
	}
	return fs
}

// rootLayout reads the default at the top of the mount. Lustre answers with that for every directory
// that has none, so only a comparison shows whether someone has striped one.
func rootLayout(k Kernel, dir int) *lov {
	var here, above unix.Stat_t
	var fs unix.Statfs_t
	if up, err := k.Openat(dir, "..", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		defer unix.Close(up)
		if k.Fstatfs(up, &fs) == nil && fs.Type == SuperMagic &&
			unix.Fstat(dir, &here) == nil && unix.Fstat(up, &above) == nil && here.Dev == above.Dev && here.Ino != above.Ino {
			return rootLayout(k, up)
		}
	}
	if l, err := defaultLayout(k, dir); err == nil {
		return &l
	}
	return nil
}

func defaultLayout(k Kernel, dir int) (lov, error) {
	l, err := readLayout(k, dir)
	if errors.Is(err, unix.ENODATA) {
		return lov{[]component{{end: endOfFile}}, 1}, nil
	}
	return l, err
}

// Unstriped returns the same filesystem for files that are to get their directory's layout.
func (fs *FS) Unstriped() *FS {
	if fs == nil {
		return nil
	}
	return &FS{kernel: fs.kernel, osts: fs.osts, striping: Striping{Keep: true, Log: fs.striping.Log}}
}

// Open calls open, and gives the file the job's layout if it has none yet.
//
// The first plain open for writing would give it the directory's. So every open for writing puts that
// off, whether or not it creates the file: nodes that race all ask for the same, and the first one wins.
func (fs *FS) Open(dir int, name string, flags int, mode uint32, open func(flags int) (int, error)) (int, error) {
	// Setting an attribute needs write permission, even on a descriptor that is open for writing.
	if fs == nil || flags&unix.O_ACCMODE == unix.O_RDONLY || flags&unix.O_CREAT != 0 && mode&0o200 == 0 {
		return open(flags)
	}
	if _, ok := fs.requested.Load(name); ok {
		return open(flags | delayCreate)
	}
	// Most opens find a layout, and then the directory's is never read.
	wanted := sync.OnceValue(func() []component { return fs.wanted(dir, name) })
	if fs.striping.keepsAll() || flags&unix.O_CREAT != 0 && wanted() == nil {
		return open(flags)
	}
	fs.delayed.RLock()
	fd, err := open(flags | delayCreate)
	bare := err == nil && !fs.stripe(fd, name, wanted)
	if bare {
		unix.Close(fd)
	}
	fs.delayed.RUnlock()
	if !bare {
		return fd, err
	}
	// A file with no layout cannot be written. A plain open gives it one, but only if this node holds no
	// other handle on it, which the client would reuse without asking the server.
	fs.delayed.Lock()
	defer fs.delayed.Unlock()
	return open(flags &^ unix.O_EXCL)
}

func (fs *FS) wanted(dir int, name string) []component {
	s := fs.striping
	template, err := fs.defaults.get(path.Dir(name), func() (lov, error) { return defaultLayout(fs.kernel, dir) })
	if err == nil && fs.root == nil && !s.chosen() {
		err = errors.New("the filesystem's default layout cannot be read")
	}
	if err != nil {
		fs.warn(name, err, "new files get their directory's layout")
		return nil
	}
	if s.whyKeep(template, fs.root) != "" {
		return nil
	}
	return s.request(template)
}

// stripe reports whether the file now has a layout, of any kind.
func (fs *FS) stripe(fd int, name string, wanted func() []component) bool {
	if _, err := readLayout(fs.kernel, fd); !isErrno(err) {
		return true
	}
	want := wanted()
	if want == nil {
		return false
	}
	if err := fs.set(fd, want); err != nil {
		fs.warn(name, fmt.Errorf("asking for %s: %w", describe(want), err), "new files get their directory's layout")
		return false
	}
	got, err := readLayout(fs.kernel, fd)
	if err == nil && !grants(got.components, want) {
		fs.warn(name, fmt.Errorf("asked for %s, got %s", describe(want), describe(got.components)), "the layout is used as it is")
	}
	return !isErrno(err)
}

func isErrno(err error) bool {
	_, ok := errors.AsType[unix.Errno](err)
	return ok
}

func (fs *FS) set(fd int, want []component) error {
	if !fs.noOverstriping.Load() {
		if err := fs.kernel.Fsetxattr(fd, LayoutAttr, encode(want), 0); !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EOPNOTSUPP) {
			return err
		}
		fs.noOverstriping.Store(true) // Lustre 2.12 has none
	}
	for i := range want {
		want[i].overstriped = false
	}
	return fs.kernel.Fsetxattr(fd, LayoutAttr, encode(want), 0)
}

// grants reports whether a layout is all that was asked for. The server may shrink or drop what is on the MDT.
func grants(got, want []component) bool {
	return slices.EqualFunc(onOSTs(got), onOSTs(want), func(c, want component) bool {
		return c.end == want.end && (c.size == want.size || want.size == 0) && (c.pool == want.pool || want.pool == "") &&
			(c.count == want.count || want.count == 0 || want.count == allOSTs)
	})
}

func onOSTs(components []component) []component {
	if len(components) > 0 && components[0].onMDT {
		return components[1:]
	}
	return components
}

// Components returns an open file's layout, or nil if lexfs does not understand it.
func (fs *FS) Components(fd int, name string) []layout.Component {
	if fs == nil {
		return nil
	}
	l, err := readLayout(fs.kernel, fd)
	if errors.Is(err, unix.ENODATA) { // it will get one later, so its objects are unknown
		return []layout.Component{{End: endOfFile}}
	} else if err != nil {
		fs.warn(name, err, "such files are written as on any other filesystem")
		return nil
	}
	return l.geometry(fs.osts)
}

func (fs *FS) warn(name string, err error, outcome string) {
	fs.warning.Do(func() { fs.striping.Log.Warn().Str("file", name).Err(err).Msg("Lustre striping: " + outcome) })
}
