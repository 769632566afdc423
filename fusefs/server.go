package fusefs

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/guard"
	"github.com/lexfs/lexfs/fusefs/internal/inflight"
	"github.com/lexfs/lexfs/fusefs/internal/inodes"
	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/namespace"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/shuffle"
)

// Config is what a mount serves. Most of its types are internal, so other programs mount through mountctl.
type Config struct {
	Mountpoint string
	Node       *shuffle.Node
	Locks      *locks.Table
	Backing    *backing.Dir
	Rules      *rules.Rules // may be nil
	Previous   *previous.Files
	Blocks     *checkpoint.Mount
	Processes  *process.Table
	Memory     int64 // --memory
	AllowRoot  bool  // root may enter the mount too
	// Namespace, if it is not nil, is where the mount is made. This process stays outside it.
	Namespace *namespace.Namespace
	// Control answers a command's control.Call. Its context ends if the client goes away.
	Control func(ctx context.Context, request []byte) []byte
	Log     zerolog.Logger
}

// Server is a mount being served.
type Server struct {
	fs   *filesystem
	done chan struct{}

	mu      sync.Mutex
	mountID int // -1 once detached
}

// Mount mounts in c.Namespace, or directly as root, or through fusermount3.
func Mount(c Config) (*Server, error) {
	fs, err := newFilesystem(c)
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %w", c.Mountpoint, err)
	}
	served := inflight.Bound(caching{fs}, c.Memory, func(err error) { c.Node.Report(".", err) })
	if c.AllowRoot {
		served = guard.Admit(served, uint32(os.Geteuid()))
	}
	target, options := fs.Mountpoint, []string(nil)
	if c.Namespace == nil {
		options = mounts.HelperOptions()
	} else if fd, err := c.Namespace.Mount(target, inflight.BufferSize); err == nil {
		target = fmt.Sprintf("/dev/fd/%d", fd) // go-fuse serves this descriptor and mounts nothing
	} else {
		return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %w; %s", c.Mountpoint, err, mounts.Alternative())
	}
	server, err := fuse.NewServer(served, target, &fuse.MountOptions{
		Options:            options,
		AllowOther:         c.AllowRoot,
		Name:               mounts.Subtype,
		FsName:             mounts.Subtype,
		DirectMount:        os.Geteuid() == 0 && c.Namespace == nil,
		MaxWrite:           inflight.BufferSize,
		MaxBackground:      256, // each rank that reads through the page cache has two reads ahead
		EnableLocks:        true,
		DisableSplice:      true,
		DisableReadDirPlus: true, // its answers would expire at once
		// The backing applies umasks and clears set-id bits. Saying so saves a getxattr before each write.
		ExtraCapabilities: fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_DONT_MASK | fuse.CAP_HANDLE_KILLPRIV | fuse.CAP_HANDLE_KILLPRIV_V2,
		Logger:            log.New(debugLog{c.Log}, "", 0),
		PanicHandler: func(cause any) fuse.Status {
			c.Log.Error().Bytes("stack", debug.Stack()).Msgf("internal error: %v", cause)
			c.Node.Report(".", fmt.Errorf("internal error: %v", cause))
			return fuse.EIO
		},
	})
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %s; `lexfs doctor` checks what FUSE needs", c.Mountpoint, mounts.Diagnose(err))
	}
	addProcessors()
	fs.openDoor()
	s := &Server{fs: fs, done: make(chan struct{})}
	s.mountID, _ = mounts.ID(fs.Mountpoint)
	go func() {
		defer close(s.done)
		server.Serve()
	}()
	if c.Namespace != nil {
		if err := c.Namespace.Refresh(fs.Mountpoint); err != nil {
			return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %w", c.Mountpoint, cmp.Or(s.Detach(), err))
		}
	}
	return s, nil
}

// addProcessors makes up for the threads that wait in system calls. go-fuse has by now chosen to keep up
// to one for each processor, and one more, reading /dev/fuse. Each holds on to its processor until the
// runtime takes it back, and peers' messages would wait meanwhile.
var addProcessors = sync.OnceFunc(func() {
	const flushing = 3
	cores := runtime.GOMAXPROCS(0)
	runtime.GOMAXPROCS(cores + min(max(cores, 2), 16) + 1 + flushing)
})

func newFilesystem(c Config) (*filesystem, error) {
	c.Mountpoint = mounts.Resolve(c.Mountpoint)
	root, err := c.Backing.Stat(".")
	if err != nil {
		return nil, err
	}
	umask := unix.Umask(0o077) // the only way to read it is to set it
	unix.Umask(umask)
	fs := &filesystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), Config: c, umask: uint32(umask), device: root.Dev,
		inodes: inodes.New[*handle](c.attrOf(&root, inodes.Other)), handles: newHandles(openLimit())}
	if inside, err := filepath.Rel(c.Backing.Path(), c.Mountpoint); err == nil && inside != "." && filepath.IsLocal(inside) {
		fs.self = inside
	}
	c.Node.OnChange(fs.pages.Changed)
	c.Node.OnDirRenamed(func(from, to string, flags uint) { fs.inodes.Move(from, to, flags, true) })
	return fs, nil
}

type debugLog struct{ zerolog.Logger }

func (l debugLog) Write(p []byte) (int, error) {
	l.Debug().Msg("go-fuse: " + strings.TrimSpace(string(p)))
	return len(p), nil
}

// Detach takes the mount out of the namespace. Files that are still open go on being served.
func (s *Server) Detach() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.done:
		return nil
	default:
	}
	if n := s.fs.Namespace; n != nil && s.mountID != -1 {
		s.mountID = -1
		return n.Detach(s.fs.Mountpoint)
	}
	// If someone else has unmounted, what lies there now is not ours, and may be the backing filesystem.
	if id, ok := mounts.ID(s.fs.Mountpoint); !ok || id != s.mountID {
		return nil
	}
	err := mounts.Detach(s.fs.Mountpoint)
	if err == nil {
		s.mountID = -1
	}
	return err
}

// Done is closed when the mount is gone and its last file has been released.
func (s *Server) Done() <-chan struct{} { return s.done }

// Attempts counts the opens of files that are not passed through, and the lookups that were refused.
func (s *Server) Attempts() int64 { return s.fs.attempts.Load() }

// Views counts the views that the interposer has set.
func (s *Server) Views() int64 { return s.fs.views.Load() }

// AwaitControl waits until every command that has called the daemon has had its reply, or for the timeout.
func (s *Server) AwaitControl(timeout time.Duration) { s.fs.controls.Wait(timeout) }
