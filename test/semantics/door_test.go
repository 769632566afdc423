package semantics

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// The side door's protocol, written out again so that a change to it shows here.
const (
	ioctlPass = 0x80604ce8

	doorHello, doorRead, doorPiece, doorDone = 1, 3, 4, 6
)

type pass struct{ name, proof, ticket [32]byte }

type doorMessage struct {
	Kind, Tag uint32
	At, N     int64
	Ticket    [32]byte
}

func passOf(t *testing.T, f *os.File) (p pass) {
	t.Helper()
	must(t, ioctl(f, ioctlPass, unsafe.Pointer(&p)))
	return p
}

// connect reaches the door of a pass as the given user.
func (p pass) connect(t *testing.T, user int) *os.File {
	t.Helper()
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	conn := os.NewFile(uintptr(socket), "door")
	t.Cleanup(func() { conn.Close() })
	together(t, 1, func(int) error {
		runtime.LockOSThread() // only this thread changes its user
		defer runtime.UnlockOSThread()
		const unchanged = ^uintptr(0)
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(user), unchanged); errno != 0 {
			return errno
		}
		err := unix.Connect(socket, &unix.SockaddrUnix{Name: "@" + string(p.name[:])})
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(os.Getuid()), unchanged); errno != 0 {
			return errors.Join(err, errno)
		}
		return err
	})
	return conn
}

// offersBytes reports whether a read through the door is answered with any of the file.
func (p pass) offersBytes(t *testing.T) bool {
	t.Helper()
	conn := p.connect(t, os.Geteuid())
	defer conn.Close()
	var hello, answer doorMessage
	must(t, binary.Read(conn, binary.NativeEndian, &hello),
		binary.Write(conn, binary.NativeEndian, doorMessage{Kind: doorRead, N: 1, Ticket: p.ticket}),
		binary.Read(conn, binary.NativeEndian, &answer))
	if hello.Kind != doorHello || answer.Kind != doorPiece && answer != (doorMessage{Kind: doorDone}) {
		t.Fatalf("the door said %+v, and then %+v", hello, answer)
	}
	return answer.Kind == doorPiece
}

func TestTheDoorAdmitsOnlyItsUserToAnOpenFile(t *testing.T) {
	job := start(t, 1)
	path := job.Path(0, "file")
	must(t, os.WriteFile(path, []byte("bytes"), 0o600))
	reader := open(t, path, os.O_RDWR)
	good := passOf(t, reader)
	altered := good
	altered.ticket[len(altered.ticket)-1]++
	if altered.offersBytes(t) {
		t.Error("a ticket that was never given reads the file")
	}
	if passOf(t, open(t, path, os.O_WRONLY)).offersBytes(t) {
		t.Error("a descriptor that only writes reads the file")
	}
	// The user's other daemons may have all the pipes for a while.
	jobtest.Eventually(t, "a good ticket to read the file", func() bool { return good.offersBytes(t) })
	t.Run("another user", func(t *testing.T) {
		jobtest.NeedRoot(t)
		if n, _ := good.connect(t, 65534).Read(make([]byte, 100)); n > 0 {
			t.Error("the door greeted another user")
		}
	})
	if must(t, reader.Close()); good.offersBytes(t) {
		t.Error("a ticket reads the file after its close")
	}
}
