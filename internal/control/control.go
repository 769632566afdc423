// Package control carries a command's request to its daemon through a virtual file at the top of the mount.
//
// The kernel therefore decides who may call: the mount's owner. The command writes a request and reads the
// reply. Its open descriptor keeps a detached mount alive until then.
package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
)

const (
	// Name is the control file's name.
	Name = ".lexfs-control"

	inodeNumber = math.MaxInt64 - 1
	maxRequest  = 1 << 20
)

// Call sends a request to the daemon of a mount, and waits for the reply.
func Call(mountpoint string, request []byte) ([]byte, error) {
	notMounted := fmt.Errorf("%s is not a lexfs mount point: %w", mountpoint, unix.ENOENT)
	name := filepath.Join(mountpoint, Name)
	// os.OpenFile would poll the file from within the runtime, where a stopped daemon would hold up timers too.
	fd, err := unix.Open(name, unix.O_RDWR|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil, notMounted
	} else if err != nil {
		return nil, &os.PathError{Op: "open", Path: mountpoint, Err: err}
	}
	f := os.NewFile(uintptr(fd), mountpoint)
	defer f.Close()
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return nil, &os.PathError{Op: "stat", Path: mountpoint, Err: err}
	} else if st.Ino != inodeNumber {
		return nil, notMounted
	}
	if _, err := f.WriteAt(request, 0); err != nil {
		return nil, err
	}
	return io.ReadAll(f)
}

// Files counts the open control files of a mount. The zero value is ready to use.
type Files struct{ open parallel.Group }

// Wait returns when no control file is open, or after the timeout.
func (c *Files) Wait(timeout time.Duration) { c.open.WaitAtMost(timeout) }

// Stat returns the control file's attributes.
func Stat() unix.Stat_t {
	return unix.Stat_t{Ino: inodeNumber, Mode: unix.S_IFREG | 0o600, Nlink: 1, Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}
}

// File is one request and its reply. It has the methods of any open file in the mount, and refuses most of them.
type File struct {
	files   *Files
	answer  func(ctx context.Context, request []byte) []byte
	ctx     context.Context
	cancel  context.CancelFunc
	replied chan struct{}
	reply   []byte

	mu      sync.Mutex
	request []byte
	started bool
}

// Open returns a file whose request goes to answer. The context ends if the command goes away.
func (c *Files) Open(answer func(ctx context.Context, request []byte) []byte) *File {
	f := &File{files: c, answer: answer, replied: make(chan struct{})}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	c.open.Add(1)
	return f
}

func (c *File) Write(_ *layout.View, off int64, p []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started || off != int64(len(c.request)) {
		return unix.EINVAL
	} else if len(c.request)+len(p) > maxRequest {
		return unix.EFBIG
	}
	c.request = append(c.request, p...)
	return nil
}

// Await starts the work at the first read, and reports whether the reply is ready.
// A signal ends the read and not the work, since a command that survives it reads again.
func (c *File) Await(interrupted <-chan struct{}) bool {
	c.mu.Lock()
	if !c.started {
		c.started = true
		go func() {
			defer close(c.replied)
			c.reply = c.answer(c.ctx, c.request)
		}()
	}
	c.mu.Unlock()
	select {
	case <-c.replied:
		return true
	case <-interrupted:
		return false
	}
}

func (c *File) Read(_ *layout.View, off int64, p []byte) (int, error) {
	return copy(p, c.reply[min(off, int64(len(c.reply))):]), nil
}

func (c *File) Release() error {
	c.cancel()
	c.files.open.Add(-1)
	return nil
}

func (*File) Append([]byte) (int64, error)        { return 0, unix.EINVAL }
func (*File) Truncate(int64) error                { return unix.EINVAL }
func (*File) Allocate(uint32, int64, int64) error { return unix.EINVAL }
func (*File) Stat() (unix.Stat_t, error)          { return Stat(), nil }
func (*File) Inode() backing.Inode                { return "" }
func (*File) Close() error                        { return nil }
func (*File) Abandon() error                      { return nil }
func (*File) Sync() error                         { return nil }
