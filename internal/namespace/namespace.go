// Package namespace mounts without fusermount3, in a user and mount namespace of the job's own.
//
// A Go program cannot enter a user namespace, since it has several threads. So each machine runs one holder,
// a process that is started in a new namespace and has the right to mount there. The daemons stay outside: they
// ask the holder to mount, and get the FUSE descriptor back. Ranks join the holder's namespace through
// nsenter. They must all share the one namespace, or MPI could not copy between their memories.
package namespace

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/site"
)

// Command is the hidden command of lexfs under which the holder and Enter run.
const Command = "namespace"

type request struct {
	Op      string
	Dir     string
	Source  string
	MaxRead int
}

const (
	opHello   = "hello"
	opMount   = "mount"
	opUnmount = "unmount"
	opBind    = "bind"
	opStat    = "stat"
)

type reply struct {
	Error  string
	Pid    int
	Mounts string // names the holder's mount namespace
}

// maxMessage holds two paths, however they are escaped.
const maxMessage = 64 << 10

// startGrace is how long a daemon waits for another on its machine to start the holder.
const startGrace = 10 * time.Second

var errGone = errors.New("the namespace's holder has gone")

// address is the holder's abstract socket. Nodes that are simulated under several host names may share a network.
func address(run string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprintf("@lexfs-namespace-%s-%08x", run, crc32.ChecksumIEEE([]byte(site.Hostname())))}
}

// Namespace is a connection to this machine's holder, which lives for as long as it has any.
type Namespace struct {
	holder reply

	mu   sync.Mutex // one call at a time
	conn *net.UnixConn
}

// Open connects to the holder for a `lexfs run`, and starts it if no other daemon on this machine has.
func Open(run string) (*Namespace, error) {
	if _, err := exec.LookPath("nsenter"); err != nil {
		return nil, errors.New("nsenter, from util-linux, is not on the PATH")
	}
	for deadline := time.Now().Add(startGrace); ; time.Sleep(10 * time.Millisecond) {
		listener, err := net.ListenUnix("unixpacket", address(run))
		if err == nil {
			return startHolder(listener, run)
		} else if !errors.Is(err, unix.EADDRINUSE) {
			return nil, err
		}
		// The daemon that has the address may not be listening yet, or may just have failed to start the holder.
		n, err := Dial(run)
		if early := errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, errGone); !early || time.Now().After(deadline) {
			return n, err
		}
	}
}

func startHolder(listener *net.UnixListener, run string) (*Namespace, error) {
	socket, err := listener.File()
	_ = listener.Close() // the holder listens on the copy
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	// Connecting first keeps the holder alive, even if another daemon comes and goes at once.
	conn, err := net.DialUnix("unixpacket", nil, address(run))
	if err != nil {
		return nil, err
	}
	holder := exec.Command("/proc/self/exe", Command, "hold")
	holder.Args[0], holder.ExtraFiles, holder.SysProcAttr = "lexfs", []*os.File{socket}, mounts.NewNamespace()
	holder.SysProcAttr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
	if err := holder.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("the kernel allows no user namespace: %w", errors.Unwrap(err)), conn.Close())
	}
	go func() { _ = holder.Wait() }() // its death shows in the calls
	_ = socket.Close()                // so that the holder's death ends the connection
	return greet(conn)
}

// Dial connects to a holder that is running.
func Dial(run string) (*Namespace, error) {
	conn, err := net.DialUnix("unixpacket", nil, address(run))
	if err != nil {
		return nil, fmt.Errorf("the job has no namespace on %s, so its daemon there has died or was never started: %w", site.Hostname(), err)
	}
	return greet(conn)
}

func greet(conn *net.UnixConn) (*Namespace, error) {
	n := &Namespace{conn: conn}
	_, err := peer(conn)
	if err == nil {
		n.holder, _, err = n.call(request{Op: opHello})
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return n, nil
}

// peer returns the process at the other end, which must be this user's: anyone can use an abstract socket.
func peer(conn *net.UnixConn) (pid int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var cred *unix.Ucred
	if err := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); err != nil {
		return 0, err
	}
	if err != nil || int(cred.Uid) != os.Geteuid() {
		return 0, cmp.Or(err, errors.New("the namespace's socket is another user's"))
	}
	return int(cred.Pid), nil
}

func (n *Namespace) call(req request) (rep reply, fds []int, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	text, _ := cbor.Marshal(req) // plain data cannot fail
	if _, err := n.conn.Write(text); err != nil {
		return rep, nil, fmt.Errorf("%w: %w", errGone, err)
	}
	text, rights := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4))
	length, rightsLength, _, _, err := n.conn.ReadMsgUnix(text, rights)
	if err != nil || length == 0 {
		return rep, nil, fmt.Errorf("%w: %w", errGone, cmp.Or(err, io.EOF))
	}
	if messages, _ := unix.ParseSocketControlMessage(rights[:rightsLength]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // Mount notices if there is none
	}
	if err = decoder.Unmarshal(text[:length], &rep); err == nil && rep.Error != "" {
		err = errors.New(rep.Error)
	}
	return rep, fds, err
}

// Paths need not be UTF-8. The options are constants, so this cannot fail.
var decoder, _ = cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode()

// Mount mounts lexfs at dir in the namespace, and returns the descriptor from which to serve it.
func (n *Namespace) Mount(dir string, maxRead int) (fd int, err error) {
	_, fds, err := n.call(request{Op: opMount, Dir: dir, MaxRead: maxRead})
	if err != nil || len(fds) != 1 {
		return -1, cmp.Or(err, errors.New("no descriptor came from the namespace's holder"))
	}
	return fds[0], nil
}

// Refresh has the kernel ask for the attributes of the mount at dir, which must be being served. Until then it
// takes the top directory for root's, and lets nothing be created there, since the namespace has no such user.
func (n *Namespace) Refresh(dir string) error {
	_, _, err := n.call(request{Op: opStat, Dir: dir})
	return err
}

// Detach takes the mount at dir out of the namespace.
func (n *Namespace) Detach(dir string) error {
	_, _, err := n.call(request{Op: opUnmount, Dir: dir})
	return err
}

// Bind makes the file source appear at target too, in the namespace.
func (n *Namespace) Bind(source, target string) error {
	_, _, err := n.call(request{Op: opBind, Source: source, Dir: target})
	return err
}

// Close ends the connection.
func (n *Namespace) Close() { _ = n.conn.Close() } // nothing is waiting to be sent
