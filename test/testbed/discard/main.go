// Command discard runs a command while a FUSE filesystem that throws its writes away is mounted, and then
// prints how many bytes it was given. It is the fastest that a mount with lexfs's options can be.
//
//	discard MOUNTPOINT CMD...
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// sink has one file, which every name leads to.
type sink struct {
	fuse.RawFileSystem
	written atomic.Int64
}

const fileID = fuse.FUSE_ROOT_ID + 1

func attr(id uint64) fuse.Attr {
	if id == fileID {
		return fuse.Attr{Ino: id, Mode: fuse.S_IFREG | 0o666, Nlink: 1}
	}
	return fuse.Attr{Ino: id, Mode: fuse.S_IFDIR | 0o777, Nlink: 2}
}

func (*sink) Lookup(_ <-chan struct{}, _ *fuse.InHeader, _ string, out *fuse.EntryOut) fuse.Status {
	out.NodeId, out.Attr = fileID, attr(fileID)
	return fuse.OK
}

func (*sink) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = attr(in.NodeId)
	return fuse.OK
}

func (*sink) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_DIRECT_IO
	return fuse.OK
}

func (s *sink) Writev(_ <-chan struct{}, in *fuse.WriteIn, _ [][]byte) (uint32, fuse.Status) {
	s.written.Add(int64(in.Size))
	return in.Size, fuse.OK
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "discard:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 2 {
		return errors.New("give a mountpoint and a command")
	}
	// These end the command, which is in the same process group. This process stays to unmount.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM)
	s := &sink{RawFileSystem: fuse.NewDefaultRawFileSystem()}
	server, err := fuse.NewServer(s, args[0], &fuse.MountOptions{ // as in fusefs.Mount
		Name: "discard", DirectMount: os.Geteuid() == 0, MaxWrite: 1 << 20, MaxBackground: 256,
		EnableLocks: true, DisableSplice: true, DisableReadDirPlus: true,
		ExtraCapabilities: fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_DONT_MASK | fuse.CAP_HANDLE_KILLPRIV | fuse.CAP_HANDLE_KILLPRIV_V2,
	})
	if err != nil {
		return err
	}
	// Like lexfs, make up for the threads that wait on /dev/fuse.
	cores := runtime.GOMAXPROCS(0)
	runtime.GOMAXPROCS(cores + min(max(cores, 2), 16) + 1)
	go server.Serve() // ends with the unmount
	cmd := exec.Command(args[1], args[2:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	err = errors.Join(cmd.Run(), server.Unmount())
	fmt.Println("discarded", s.written.Load())
	return err
}
