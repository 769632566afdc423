package fusefs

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
	"github.com/lexfs/lexfs/layout"
)

// A command reaches its daemon through a virtual file at the top of the mount, so the kernel decides who
// may: the mount's owner. It writes a request and reads the reply. Its open descriptor keeps a detached
// mount alive until then.
const (
	controlName   = hiddenPrefix + "control"
	controlNumber = math.MaxInt64 - 1
	maxRequest    = 1 << 20
)

// Control sends a request to the daemon of a mount, and waits for the reply.
func Control(mountpoint string, request []byte) ([]byte, error) {
	notMounted := fmt.Errorf("%s is not a lexfs mount point: %w", mountpoint, unix.ENOENT)
	name := filepath.Join(mountpoint, controlName)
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
	} else if st.Ino != controlNumber {
		return nil, notMounted
	}
	if _, err := f.WriteAt(request, 0); err != nil {
		return nil, err
	}
	return io.ReadAll(f)
}

// AwaitControl waits until every Control client has had its reply, or for the timeout.
func (s *Server) AwaitControl(timeout time.Duration) {
	if idle, open := s.fs.controls.idle(); open {
		select {
		case <-idle:
		case <-time.After(timeout):
		}
	}
}

// controls counts the open control files.
type controls struct {
	mu     sync.Mutex
	open   int
	closed chan struct{} // closed when the count returns to 0
}

func (c *controls) add(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == 0 {
		c.closed = make(chan struct{})
	}
	if c.open += n; c.open == 0 {
		close(c.closed)
	}
}

func (c *controls) idle() (_ <-chan struct{}, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed, c.open > 0
}

func controlStat() unix.Stat_t {
	return unix.Stat_t{Ino: controlNumber, Mode: unix.S_IFREG | 0o600, Nlink: 1, Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}
}

// control is one request and its reply.
type control struct {
	fs      *filesystem
	ctx     context.Context
	cancel  context.CancelFunc
	replied chan struct{}
	reply   []byte

	mu      sync.Mutex
	request []byte
	started bool
}

func (fs *filesystem) newControl() *control {
	c := &control{fs: fs, replied: make(chan struct{})}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	fs.controls.add(1)
	return c
}

func (c *control) Write(_ *layout.View, off int64, p []byte) error {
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

// await starts the work at the first read. A signal ends the read and not the work, since a client that
// survives it reads again.
func (c *control) await(interrupted <-chan struct{}) bool {
	c.mu.Lock()
	if !c.started {
		c.started = true
		go func() {
			defer close(c.replied)
			c.reply = c.fs.Control(c.ctx, c.request)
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

func (c *control) Read(_ *layout.View, off int64, p []byte) (int, error) {
	return copy(p, c.reply[min(off, int64(len(c.reply))):]), nil
}

func (c *control) Release() error {
	c.cancel()
	c.fs.controls.add(-1)
	return nil
}

func (*control) Append([]byte) (int64, error)        { return 0, unix.EINVAL }
func (*control) Truncate(int64) error                { return unix.EINVAL }
func (*control) Allocate(uint32, int64, int64) error { return unix.EINVAL }
func (*control) Stat() (unix.Stat_t, error)          { return controlStat(), nil }
func (*control) Inode() backing.Inode                { return "" }
func (*control) Deliver() error                      { return nil }
func (*control) Flush() error                        { return nil }
func (*control) Abandon() error                      { return nil }
func (*control) Sync() error                         { return nil }
