package door

import (
	"encoding/binary"
	"math"
	"os"
)

const (
	// maxPiece is the size of a pipe: the most that an ordinary user may ask for, by default.
	maxPiece = 1 << 20

	// lanes is how many pieces of one transfer are under way at a time.
	lanes = 4

	nameSize    = 32
	ticketSize  = 32
	messageSize = 24 + ticketSize
)

// A Ticket stands for an open file. Only Files knows how.
type Ticket [ticketSize]byte

// A Pass is the name of the door's socket, the proof that the door will give, and a ticket. Anyone can see the
// name, and could take it in another network namespace. Only the mount's own daemon knows the proof.
type Pass [nameSize + 2*ticketSize]byte

type kind uint32

const (
	kindHello kind = iota + 1 // ticket is the proof
	kindWrite                 // n bytes at packed offset at; tag is where in a page the rank's buffer begins
	kindRead                  // likewise
	kindPiece                 // n bytes, at that far into the transfer; tag is the lane
	kindReady                 // tag is the lane
	kindDone                  // the first n bytes have been moved, and no piece is under way
)

// message is one packet. Its fields are sent in this order, in the machine's byte order.
type message struct {
	kind   kind
	tag    uint32
	at, n  int64
	ticket Ticket
}

func (m *message) encode(b *[messageSize]byte) []byte {
	binary.NativeEndian.PutUint32(b[0:], uint32(m.kind))
	binary.NativeEndian.PutUint32(b[4:], m.tag)
	binary.NativeEndian.PutUint64(b[8:], uint64(m.at))
	binary.NativeEndian.PutUint64(b[16:], uint64(m.n))
	copy(b[24:], m.ticket[:])
	return b[:]
}

func decode(b *[messageSize]byte) message {
	return message{
		kind: kind(binary.NativeEndian.Uint32(b[0:])), tag: binary.NativeEndian.Uint32(b[4:]),
		at: int64(binary.NativeEndian.Uint64(b[8:])), n: int64(binary.NativeEndian.Uint64(b[16:])), ticket: Ticket(b[24:]),
	}
}

// parse accepts only what a rank may send.
func parse(packet []byte) (m message, ok bool) {
	if len(packet) != messageSize {
		return m, false
	}
	switch m = decode((*[messageSize]byte)(packet)); m.kind {
	case kindWrite, kindRead:
		return m, m.at >= 0 && m.n > 0 && m.n <= math.MaxInt64-m.at && int64(m.tag) < int64(os.Getpagesize())
	case kindReady:
		return m, m.tag < lanes
	}
	return m, false
}
