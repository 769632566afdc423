package faults

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// A client is one node's mount of a shared directory, with the habits of some network filesystems.
type client struct {
	number   func(real uint64) uint64 // gives the inode number that it shows
	remember bool                     // that names do not exist, until it is asked for their directory's attributes

	mu     sync.Mutex
	absent map[*fs.Inode]map[string]bool
	misses int
}

type clientNode struct {
	*fs.LoopbackNode
	*client
}

func (c *client) mount(t *testing.T, dir string) string {
	jobtest.NeedFUSE(t)
	jobtest.NeedRoot(t)
	c.absent = map[*fs.Inode]map[string]bool{}
	mount, hour := t.TempDir(), time.Hour
	var st syscall.Stat_t
	must(t, syscall.Stat(dir, &st))
	root := &clientNode{&fs.LoopbackNode{RootData: &fs.LoopbackRoot{Path: dir, Dev: st.Dev}}, c}
	raw := fs.NewNodeFS(root, &fs.Options{AttrTimeout: &hour})
	syscall.ForkLock.RLock() // go-fuse opens /dev/fuse without O_CLOEXEC, and a daemon that inherited it could never exit
	server, err := fuse.NewServer(renumbered{raw, c}, mount, &fuse.MountOptions{DirectMountStrict: true, DisableReadDirPlus: true})
	syscall.ForkLock.RUnlock()
	must(t, err)
	go server.Serve()
	must(t, server.WaitMount())
	t.Cleanup(func() {
		jobtest.ForceUnmount(mount)
		server.Wait()
	})
	return mount
}

func (n *clientNode) WrapChild(_ context.Context, ops fs.InodeEmbedder) fs.InodeEmbedder {
	return &clientNode{ops.(*fs.LoopbackNode), n.client}
}

func (n *clientNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.absent[&n.Inode][name] {
		return nil, syscall.ENOENT
	}
	child, errno := n.LoopbackNode.Lookup(ctx, name, out)
	if errno == syscall.ENOENT && n.remember && (name == ".lexfs-test" || name == "invitation") { // those that node 0 makes
		n.absent[&n.Inode] = map[string]bool{name: true}
		n.misses++
	}
	return child, errno
}

func (n *clientNode) Getattr(ctx context.Context, f fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	n.mu.Lock()
	delete(n.absent, &n.Inode)
	n.mu.Unlock()
	return n.LoopbackNode.Getattr(ctx, f, out)
}

func (n *clientNode) Statx(context.Context, fs.FileHandle, uint32, uint32, *fuse.StatxOut) syscall.Errno {
	return syscall.ENOSYS // so that the kernel asks Getattr
}

// renumbered changes the inode numbers in a filesystem's answers.
type renumbered struct {
	fuse.RawFileSystem
	*client
}

func (r renumbered) show(attr *fuse.Attr, status fuse.Status) fuse.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	if status.Ok() && r.number != nil {
		attr.Ino = r.number(attr.Ino)
	}
	return status
}

func (r renumbered) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return r.show(&out.Attr, r.RawFileSystem.Lookup(cancel, in, name, out))
}

func (r renumbered) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return r.show(&out.Attr, r.RawFileSystem.GetAttr(cancel, in, out))
}

func (r renumbered) Create(cancel <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return r.show(&out.Attr, r.RawFileSystem.Create(cancel, in, name, out))
}

func shifted(real uint64) uint64 { return real + 1<<40 }

// counting numbers the probes as it meets them, and agrees with other clients on everything else. Two of them
// give the first probe that each meets the same number.
func counting(dir string) *client {
	given := map[uint64]uint64{}
	return &client{number: func(real uint64) uint64 {
		probes, _ := filepath.Glob(dir + "/.lexfs-*/*/*probe*")
		for _, name := range probes {
			if info, err := os.Stat(name); err == nil && info.Sys().(*syscall.Stat_t).Ino == real && given[real] == 0 {
				given[real] = shifted(uint64(len(given)))
			}
		}
		return cmp.Or(given[real], real)
	}}
}

func TestNodesMustAgreeOnWhatAFileIs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		views func(t *testing.T, dir string) []string
		state bool // is kept elsewhere
		want  string
	}{
		"other numbers": {want: "different inode numbers", views: func(t *testing.T, dir string) []string {
			return []string{dir, dir, (&client{number: shifted}).mount(t, dir)}
		}},
		"other numbers, and state elsewhere": {state: true, want: "different inode numbers", views: func(t *testing.T, dir string) []string {
			return []string{dir, (&client{number: shifted}).mount(t, dir)}
		}},
		"numbers that coincide at first": {want: "different inode numbers", views: func(t *testing.T, dir string) []string {
			return []string{counting(dir).mount(t, dir), counting(dir).mount(t, dir)}
		}},
		"two directories": {state: true, want: "one directory that all nodes share", views: func(t *testing.T, dir string) []string {
			return []string{dir, t.TempDir()}
		}},
		"clients that agree": {state: true, views: func(t *testing.T, dir string) []string {
			return []string{(&client{number: shifted}).mount(t, dir), (&client{number: shifted}).mount(t, dir)}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, o := t.TempDir(), options(0)
			if o.Backing = c.views(t, dir); c.state {
				o.Flags = append(o.Flags, "--state="+t.TempDir())
			}
			if c.want == "" {
				j, r := jobtest.Start(t, o), newRank(t)
				files := []file{r.open(j.Path(0, "f")), r.open(j.Path(1, "f"))}
				for record := range int64(200) {
					must(t, files[record%2].write(1, record*100, 100))
				}
				must(t, files[0].close(), files[1].close())
				j.Stop()
				wantBytes(t, dir+"/f", 1, 200*100)
				wantNames(t, dir, "f")
				return
			}
			j := jobtest.New(t, o)
			for node := range j.Mounts {
				j.StartNode(node)
			}
			for _, r := range j.Wait() {
				wantExit(t, r, 3, c.want)
			}
			wantNames(t, dir, "")
		})
	}
}

// NFS does this for 30 to 60 s, and the client here for ever.
func TestJoiningThroughAClientThatRemembersAbsentNames(t *testing.T) {
	t.Parallel()
	dir, nfs, o := t.TempDir(), &client{remember: true}, options(0)
	o.Backing = []string{dir, nfs.mount(t, dir)}
	j := jobtest.New(t, o)
	j.StartNode(1)
	jobtest.Eventually(t, "node 1 to look for node 0", func() bool {
		nfs.mu.Lock()
		defer nfs.mu.Unlock()
		return nfs.misses > 0
	})
	j.StartNode(0)
	j.AwaitMounts()
	j.Stop()
}
