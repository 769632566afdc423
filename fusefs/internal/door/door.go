// Package door is the side door: it moves large transfers between a rank's own pages and the daemon through
// pipes, so that their bytes do not cross /dev/fuse. The other end is the interposer's door.c.
//
// A rank asks its open file for a [Pass], connects to the socket that the pass names, and asks for a whole
// transfer at once. The daemon cuts it into pieces, works on several at a time, and lends the rank a pipe for each:
//
//	rank                          daemon
//	                          <-  hello, with the pass's proof
//	write or read, ticket     ->
//	                          <-  piece, with a pipe     A write's is empty, and a read's is full.
//	ready                     ->                         The rank has filled or emptied it.
//	                          <-  done, with a count
//
// The door reports no errors. It stops at the first piece that it cannot move, for whatever reason, and says
// how far it got. The rank takes the next bytes through the mount, which has the error if there is one.
//
// A rank may be stopped or killed at any time. So [Files] is called only with a piece that is all in its pipe,
// or with an empty pipe, and the daemon holds nothing but that pipe while it waits for the rank.
package door

import (
	"crypto/rand"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Files is what lies behind the door. The methods mean what shuffle.Handle's do, for the open file that
// a ticket stands for. They are called concurrently.
type Files interface {
	WriteFrom(t Ticket, packed int64, pipe, n int) (done int, err error)
	ReadTo(t Ticket, packed int64, pipe int, overflow []byte) (piped, n int, err error)
}

// Door serves the ranks of one mount.
type Door struct {
	files    Files
	user     uint32
	name     [nameSize]byte
	proof    Ticket
	listener *net.UnixListener
	pipes    *pool
	moved    atomic.Int64
	running  sync.WaitGroup

	mu    sync.Mutex
	conns map[*conn]struct{} // nil once closed
}

// Open listens on a new socket in the abstract namespace, for at most maxConns connections from one user.
func Open(files Files, user uint32, maxConns int) (*Door, error) {
	d := &Door{files: files, user: user, pipes: newPool(), conns: map[*conn]struct{}{}}
	copy(d.name[:], "lexfs-"+rand.Text())
	rand.Read(d.proof[:])
	var err error
	if d.listener, err = net.ListenUnix("unixpacket", &net.UnixAddr{Name: "@" + string(d.name[:])}); err != nil {
		return nil, err
	}
	d.running.Go(func() { d.accept(maxConns) })
	return d, nil
}

// Pass returns what a rank needs to reach the file of a ticket.
func (d *Door) Pass(t Ticket) (p Pass) {
	copy(p[:], d.name[:])
	copy(p[nameSize:], d.proof[:])
	copy(p[nameSize+len(d.proof):], t[:])
	return p
}

// Moved counts the bytes that have come through, in both directions.
func (d *Door) Moved() int64 { return d.moved.Load() }

// Close waits for the calls on Files that have begun, and for no rank.
func (d *Door) Close() {
	_ = d.listener.Close() // it only wakes accept
	d.mu.Lock()
	for c := range d.conns {
		c.interrupt()
	}
	d.conns = nil
	d.mu.Unlock()
	d.running.Wait()
	d.pipes.rest()
}

func (d *Door) accept(maxConns int) {
	for {
		socket, err := d.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // out of descriptors or memory, and no event tells when that ends
			time.Sleep(patience)
		} else if !d.admit(socket, maxConns) {
			_ = socket.Close() // nothing was sent
		}
	}
}

func (d *Door) admit(socket *net.UnixConn, maxConns int) bool {
	if user, err := peerOf(socket); err != nil || user != d.user {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.conns == nil || len(d.conns) >= maxConns {
		return false
	}
	c := &conn{door: d, socket: socket}
	d.conns[c] = struct{}{}
	d.running.Go(func() {
		c.serve()
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.conns, c)
	})
	return true
}

func peerOf(socket *net.UnixConn) (user uint32, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	if err := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); err != nil {
		return 0, err
	}
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	return peer.Uid, nil
}
