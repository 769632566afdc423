package fusefs

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/moby/sys/mountinfo"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/shuffle"
)

const (
	subtype  = "lexfs"
	maxWrite = 1 << 20

	// maxInflight bounds the buffers of writes in progress, however many ranks write. Others wait in the kernel.
	maxInflight = 32 << 20
)

// Config is what a mount serves.
type Config struct {
	Mountpoint string
	Node       *shuffle.Node
	Locks      *locks.Table
	Backing    *backing.Dir
	Rules      *rules.Rules // may be nil
	Blocks     *checkpoint.Mount
	AllowRoot  bool // see guarded
	// Control answers a client's Control call. Its context ends if the client goes away.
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

// Mount mounts directly as root, and otherwise through fusermount3.
func Mount(c Config) (*Server, error) {
	fs, err := newFilesystem(c)
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %w", c.Mountpoint, err)
	}
	var served fuse.RawFileSystem = fs
	if c.AllowRoot {
		served = guarded{fs, uint32(os.Geteuid())}
	}
	server, err := fuse.NewServer(served, fs.Mountpoint, &fuse.MountOptions{
		AllowOther:              c.AllowRoot,
		Name:                    subtype,
		FsName:                  subtype,
		DirectMount:             os.Geteuid() == 0,
		MaxWrite:                maxWrite,
		MaxInflightRequestBytes: maxInflight,
		MaxBackground:           64,
		EnableLocks:             true,
		DisableSplice:           true,
		DisableReadDirPlus:      true, // its answers would expire at once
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
		return nil, exit.Errorf(exit.Unable, "cannot mount at %s: %s; `lexfs doctor` checks what FUSE needs", c.Mountpoint, diagnose(err))
	}
	addProcessors()
	s := &Server{fs: fs, done: make(chan struct{})}
	s.mountID, _ = mountedAt(fs.Mountpoint)
	go func() {
		defer close(s.done)
		server.Serve()
	}()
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
	var err error
	if c.Mountpoint, err = resolve(c.Mountpoint); err != nil {
		return nil, err
	}
	root, err := c.Backing.Stat(".")
	if err != nil {
		return nil, err
	}
	umask := unix.Umask(0o077) // the only way to read it is to set it
	unix.Umask(umask)
	fs := &filesystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), Config: c, umask: uint32(umask), device: root.Dev,
		inodes: newInodes(&root), handles: newHandles(openLimit())}
	if inside, err := filepath.Rel(c.Backing.Path(), c.Mountpoint); err == nil && inside != "." && filepath.IsLocal(inside) {
		fs.self = inside
	}
	c.Node.OnDirRenamed(func(from, to string, flags uint) { fs.inodes.move(from, to, flags, true) })
	return fs, nil
}

type debugLog struct{ zerolog.Logger }

func (l debugLog) Write(p []byte) (int, error) {
	l.Debug().Msg("go-fuse: " + strings.TrimSpace(string(p)))
	return len(p), nil
}

// diagnose names the likely cause, since fusermount3 gives only an exit status.
func diagnose(err error) string {
	if denied := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); denied != nil {
		return "FUSE is not available: /dev/fuse: " + denied.Error()
	}
	if _, missing := fusermount(); missing != nil {
		return missing.Error()
	}
	return strings.TrimSpace(err.Error())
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
	// If someone else has unmounted, what lies there now is not ours, and may be the backing filesystem.
	if id, ok := mountedAt(s.fs.Mountpoint); !ok || id != s.mountID {
		return nil
	}
	err := detach(s.fs.Mountpoint)
	if err == nil {
		s.mountID = -1
	}
	return err
}

// Done is closed when the mount is gone and its last file has been released.
func (s *Server) Done() <-chan struct{} { return s.done }

// Views counts the views that the interposer has set.
func (s *Server) Views() int64 { return s.fs.views.Load() }

// Unmount detaches the lexfs mount at a path, even if its daemon is dead. It leaves anything else alone.
func Unmount(mountpoint string) error {
	mountpoint, err := resolve(mountpoint)
	if err != nil {
		return err
	}
	if _, ok := mountedAt(mountpoint); !ok {
		return nil
	}
	return detach(mountpoint)
}

func detach(mountpoint string) error { return tryDetach(mountpoint, 5) }

func tryDetach(mountpoint string, tries int) error {
	err := unix.Unmount(mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.EPERM) {
		var program string
		if program, err = fusermount(); err == nil {
			helper := exec.Command(program, "-u", "-z", mountpoint)
			out, failed := helper.CombinedOutput()
			if helper.ProcessState != nil && !helper.ProcessState.Exited() && tries > 1 {
				// A scheduler signals every process of a job, the helper too.
				if _, ok := mountedAt(mountpoint); !ok {
					return nil
				}
				return tryDetach(mountpoint, tries-1)
			}
			if failed != nil {
				err = fmt.Errorf("%w: %s", failed, strings.TrimSpace(string(out)))
			}
		}
	}
	if err != nil {
		return fmt.Errorf("cannot unmount %s: %w", mountpoint, err)
	}
	return nil
}

func fusermount() (string, error) {
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount", "/bin/fusermount"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errors.New("fusermount3 is not installed (the package is usually fuse3)")
}

// resolve is realpath(3), without asking the mount itself, whose daemon may be dead.
func resolve(name string) (string, error) {
	name, err := filepath.Abs(name)
	for links := 0; err == nil; links++ {
		var dir string
		if dir, err = filepath.EvalSymlinks(filepath.Dir(name)); err != nil {
			break
		}
		name = filepath.Join(dir, filepath.Base(name))
		target, noLink := os.Readlink(name)
		switch {
		case noLink != nil:
			return name, nil
		case links == 40:
			err = unix.ELOOP
		case filepath.IsAbs(target):
			name = filepath.Clean(target)
		default:
			name = filepath.Join(dir, target)
		}
	}
	return "", err
}

// mountedAt returns the id of the topmost mount at a resolved path, and whether lexfs made it.
func mountedAt(mountpoint string) (id int, lexfs bool) {
	all, _ := mountinfo.GetMounts(nil) // without /proc nothing could have been mounted
	for _, m := range all {
		if m.Mountpoint == mountpoint {
			id, lexfs = m.ID, m.FSType == "fuse."+subtype
		}
	}
	return id, lexfs
}
