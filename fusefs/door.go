package fusefs

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/door"
)

// A ticket is a handle's number, the thread that asked for it, and the handle's token.
const (
	ticketThread = 4
	ticketToken  = 8
)

type token [len(door.Ticket{}) - ticketToken]byte

// admission lets the side door use a handle. Only a process that has the file open can learn the token.
type admission struct {
	token atomic.Pointer[token]
	inUse sync.RWMutex // shared by the pieces under way, none of which waits for a rank
}

// revoke voids the handle's tickets, and waits for the pieces under way. The kernel does the same for its own
// writes: a killed rank's close comes after the last of them. A rank that lives on asks for a new ticket.
func (a *admission) revoke() {
	a.inUse.Lock()
	defer a.inUse.Unlock()
	a.token.Store(nil)
}

func (h *handle) ticket(thread uint32) (t door.Ticket) {
	current := h.admission.token.Load()
	for current == nil {
		fresh := new(token)
		rand.Read(fresh[:])
		h.admission.token.CompareAndSwap(nil, fresh)
		current = h.admission.token.Load()
	}
	binary.NativeEndian.PutUint32(t[:], uint32(h.fh))
	binary.NativeEndian.PutUint32(t[ticketThread:], thread)
	copy(t[ticketToken:], current[:])
	return t
}

// openDoor does without a door if the system refuses one. Everything then comes through the mount.
func (fs *filesystem) openDoor() {
	var err error
	// Connections get a sixteenth of the daemon's descriptors at most: see openLimit.
	if fs.door, err = door.Open(ticketed{fs}, uint32(os.Geteuid()), openLimit()/8); err != nil {
		fs.Log.Debug().Err(err).Msg("there is no side door")
	}
}

func (fs *filesystem) closeDoor() {
	if fs.door != nil {
		fs.door.Close()
	}
}

// DoorBytes counts the bytes that were written or read through the side door.
func (s *Server) DoorBytes() int64 {
	if s.fs.door == nil {
		return 0
	}
	return s.fs.door.Moved()
}

// ticketed is the open files as the side door sees them.
type ticketed struct{ fs *filesystem }

// enter returns a ticket's handle with its inUse lock held, or nil. It checks the access mode, as the kernel would.
func (f ticketed) enter(t door.Ticket, refusedMode int) *handle {
	fh := uint64(binary.NativeEndian.Uint32(t[:]))
	if fh >= uint64(len(f.fs.handles.slots)) {
		return nil
	}
	h := f.fs.handles.get(fh)
	if h == nil || h.flags&unix.O_ACCMODE == refusedMode || h.flags&unix.O_ACCMODE == unix.O_ACCMODE {
		return nil
	}
	h.admission.inUse.RLock()
	if current := h.admission.token.Load(); current == nil || subtle.ConstantTimeCompare(current[:], t[ticketToken:]) != 1 {
		h.admission.inUse.RUnlock()
		return nil
	}
	return h
}

func (f ticketed) WriteFrom(t door.Ticket, packed int64, pipe, n int) (done int, err error) {
	h := f.enter(t, unix.O_RDONLY)
	if h == nil {
		return 0, unix.EBADF
	}
	defer h.admission.inUse.RUnlock()
	if h.flags&unix.O_APPEND != 0 { // pieces go at their offsets, and an append may not
		return 0, unix.EBADF
	}
	return f.fs.write(h, writeRequest{thread: binary.NativeEndian.Uint32(t[ticketThread:]), off: packed, n: n, pipe: pipe})
}

func (f ticketed) ReadTo(t door.Ticket, packed int64, pipe int, overflow []byte) (piped, n int, err error) {
	h := f.enter(t, unix.O_WRONLY)
	if h == nil {
		return 0, 0, unix.EBADF
	}
	defer h.admission.inUse.RUnlock()
	view, overflow := h.readable(packed, overflow)
	if len(overflow) == 0 {
		return 0, 0, nil
	}
	return h.content.(shuffled).ReadTo(view, packed, pipe, overflow)
}
