package namespace

import (
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync/atomic"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/mounts"
)

// Hold is the holder. It serves the socket that Open gave it until its last connection ends.
//
// A daemon's death removes no mount: ranks would go on to write to the directory under it. The dead mount
// gives them errors, and goes with the namespace when their last process has ended.
func Hold() error {
	// A scheduler signals every process of a job, and new ranks may start after that.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1, unix.SIGUSR2)
	listener, err := net.FileListener(os.NewFile(3, "socket"))
	if err != nil {
		return fmt.Errorf("only a daemon can start the holder: %w", err)
	}
	var open atomic.Int32
	for {
		conn, err := listener.Accept()
		if err != nil {
			return nil // the last connection has ended
		}
		open.Add(1)
		go func() {
			if serve(conn.(*net.UnixConn)); open.Add(-1) == 0 {
				_ = listener.Close() // this ends the loop
			}
		}()
	}
}

func serve(conn *net.UnixConn) {
	defer conn.Close()
	// In here all other users have the id of nobody, so if the job is nobody's, only a signal tells them apart.
	if pid, err := peer(conn); err != nil || pid <= 0 || unix.Kill(pid, 0) != nil {
		return
	}
	text := make([]byte, maxMessage)
	for {
		var req request
		length, err := conn.Read(text)
		if err != nil || decoder.Unmarshal(text[:length], &req) != nil {
			return
		}
		rep := reply{Pid: os.Getpid(), Mounts: ownMounts()}
		var rights []byte
		device, err := perform(req)
		if err != nil {
			rep.Error = fmt.Sprintf("in the job's user namespace: %v", err)
		} else if device >= 0 {
			rights = unix.UnixRights(device)
		}
		answer, _ := cbor.Marshal(rep)                   // plain data cannot fail
		_, _, _ = conn.WriteMsgUnix(answer, rights, nil) // the next read fails likewise
		if device >= 0 {
			_ = unix.Close(device) // a copy kept here would outlive the daemon, and ranks would wait on it
		}
	}
}

// perform returns the FUSE descriptor of a new mount, and otherwise -1.
func perform(req request) (device int, err error) {
	switch req.Op {
	case opHello: // some distributions allow the namespace but no mount in it
		return -1, os.NewSyscallError("mount", unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""))
	case opUnmount:
		return -1, os.NewSyscallError("umount", unix.Unmount(req.Dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW))
	case opStat:
		return -1, os.NewSyscallError("stat", unix.Stat(req.Dir, new(unix.Stat_t)))
	case opBind:
		return -1, os.NewSyscallError("mount", unix.Mount(req.Source, req.Dir, "", unix.MS_BIND, ""))
	case opMount:
		// The kernel takes only a descriptor that was opened in this user namespace.
		if device, err = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
			return -1, fmt.Errorf("/dev/fuse: %w", err)
		}
		options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d", device, unix.S_IFDIR, os.Geteuid(), os.Getegid(), req.MaxRead)
		return device, os.NewSyscallError("mount", unix.Mount(mounts.Subtype, req.Dir, "fuse."+mounts.Subtype, unix.MS_NOSUID|unix.MS_NODEV, options))
	}
	return -1, fmt.Errorf("unknown request %q", req.Op)
}

func ownMounts() string {
	name, _ := os.Readlink("/proc/self/ns/mnt") // without /proc nsenter fails too
	return name
}
