// Package throttle shows a directory through a mount that moves only so many bytes in a second. It
// stands for a simulated node's link to its file servers, and slows ranks and daemons alike.
package throttle

import (
	"os"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
)

// Mount shows dir at mountpoint. Reads and writes share the rate, and nothing is cached above it.
func Mount(dir, mountpoint string, bytesPerSecond int64) (unmount func() error, err error) {
	root, err := fs.NewLoopbackRoot(dir)
	if err != nil {
		return nil, err
	}
	options := &fs.Options{MountOptions: fuse.MountOptions{
		Name: "lexfs-throttle", DirectMount: os.Geteuid() == 0, MaxWrite: 1 << 20, DisableSplice: true,
		DisabledCapabilities: fuse.CAP_PASSTHROUGH, // the kernel would go round the limit
	}}
	server, err := fuse.NewServer(&link{RawFileSystem: fs.NewNodeFS(root, options), rate: bytesPerSecond}, mountpoint, &options.MountOptions)
	if err != nil {
		return nil, err
	}
	go server.Serve() // ends with the unmount
	if err := server.WaitMount(); err != nil {
		_ = server.Unmount() // the first error is the cause
		return nil, err
	}
	return server.Unmount, nil
}

type link struct {
	fuse.RawFileSystem
	rate int64

	mu   sync.Mutex
	free time.Time // when the requests so far will have crossed
}

// cross waits until n bytes have had their turn. Unlike a token bucket, an idle link saves up nothing.
func (l *link) cross(n int64) {
	l.mu.Lock()
	now := time.Now()
	wait := max(l.free.Sub(now), 0) + time.Duration(n*int64(time.Second)/l.rate)
	l.free = now.Add(wait)
	l.mu.Unlock()
	time.Sleep(wait)
}

func (l *link) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	status := l.RawFileSystem.Open(cancel, in, out)
	out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	return status
}

func (l *link) Create(cancel <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	status := l.RawFileSystem.Create(cancel, in, name, out)
	out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	return status
}

func (l *link) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	result, status := l.RawFileSystem.Read(cancel, in, buf)
	if status.Ok() {
		l.cross(int64(result.Size()))
	}
	return result, status
}

// Writev is what the server tries first for every write.
func (l *link) Writev(cancel <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	l.cross(int64(in.Size))
	return l.RawFileSystem.Writev(cancel, in, data)
}
