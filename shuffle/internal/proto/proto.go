// Package proto is what a file's opener, home and owners say to each other. It holds no state.
package proto

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/layout"
)

// Nobody stands for no node.
const Nobody = -1

var (
	// ErrMalformed refuses a request that no correct peer would send.
	ErrMalformed = fmt.Errorf("malformed request from a peer: %w", syscall.EINVAL)
	// ErrRetired answers a call about a record that has ended.
	ErrRetired = fmt.Errorf("the file is no longer in use: %w", syscall.EIDRM)
	// ErrUnreadable says that every node has the backing file open for writing only.
	ErrUnreadable = errors.New("no node may read the backing file")
)

// ID names one record of a file, and the node that is its home. It is never reused.
type ID uint64

// NewID returns the id of the nth record that a home has made.
func NewID(n uint64, home, nodes int) ID { return ID(n*uint64(nodes) + uint64(home)) }

// Home returns the node that holds the record.
func (id ID) Home(nodes int) int { return int(uint64(id) % uint64(nodes)) }

// Info is what a home tells the members of a file. Messages may overtake one another, so each carries
// all of it, and the highest version wins.
type Info struct {
	ID           ID
	Ino, Version uint64
	Path, Name   string // Name, if set, is what users call the file
	Placement    layout.Placement
	Exclusive    bool // only one node has opened the file, and it owns every extent

	Epoch uint64   // changes when bytes are cut off, change owners or are changed from outside
	Start Measure  // the backing file when the epoch began
	Seen  *Measure // the backing file now; nil if it was written since it was last measured
	Size  int64    // the file is at least this long

	Reader, Writer int // the keepers: nodes that have a descriptor of each kind

	// Quiet is a lease: nobody is writing, and the home will say so before anybody does. So Size is
	// exact, and what was read stays true.
	Quiet   bool
	Stored  bool // no owner holds dirty bytes
	Watched bool // some member wants to hear of every close

	Fault *Fault
}

// Label returns what to call the file in messages.
func (i *Info) Label() string {
	if i.Name != "" {
		return i.Name
	}
	return i.Path
}

// Owner returns the node that holds an extent.
func (i *Info) Owner(extent int64) int {
	if i.Exclusive {
		return i.Placement.First
	}
	return i.Placement.Owner(extent)
}

// Valid reports whether a path and a placement from a peer are safe to use in a job of that many nodes.
func Valid(path string, p layout.Placement, nodes int) bool {
	return backing.Confined(path) && p.Nodes == nodes && p.Check() == nil
}

// Measure is what stat says of a backing file. Times are in nanoseconds since 1970.
type Measure struct {
	Size, Modified, Changed int64
	Links                   uint64
	// Aged says that the last change lay further back than the filesystem's clock can blur, so that any
	// later change gives another Measure.
	Aged bool
}

// Tick is how far a file's time may lag: two ticks of the slowest kernel clock.
const Tick = 20 * time.Millisecond

// MeasureOf returns the Measure of a stat that began at a time.
func MeasureOf(st *unix.Stat_t, began int64) Measure {
	m := Measure{Size: st.Size, Modified: st.Mtim.Nano(), Changed: st.Ctim.Nano(), Links: uint64(st.Nlink)} //nolint:unconvert // 32 bits on arm64
	blur := int64(Tick)
	if st.Ctim.Nsec == 0 {
		blur = 2e9 // Lustre keeps whole seconds
	}
	m.Aged = began-m.Changed > blur
	return m
}

// Matches reports whether the two show no change to the file's contents.
func (m *Measure) Matches(other Measure) bool {
	return m != nil && m.Size == other.Size && m.Modified == other.Modified
}

// Progress is what a member knows of the writes to a file.
type Progress struct {
	Epoch    uint64
	Size     int64
	Modified int64 // in nanoseconds since 1970

	// Activation counts the times that this member has asked to write. A report may arrive after the
	// next request, and the home then knows that it is out of date.
	Activation uint64
	Idle       bool   // the owners have all that it wrote, and it will ask before it writes again
	Unfinished bool   // one of its handles has changed the file and is not closed; only End reports it
	Busy       bool   // a write is in progress; only End reports it
	Owners     []byte // a bit for each node to which it has written
}

// Fault is the error that sticks to a file.
type Fault struct {
	Node  int
	Errno uint16 // not a syscall.Errno, which CBOR cannot carry
	Cause string
}

func (f *Fault) Error() string { return fmt.Sprintf("node %d: %s", f.Node, f.Cause) }
func (f *Fault) Unwrap() error { return syscall.Errno(f.Errno) }

// AsFault describes an error that a node met. Any errno but those of a full disk becomes EIO, since an
// application that got EINTR or EAGAIN would just try again.
func AsFault(node int, err error) *Fault {
	if f, ok := errors.AsType[*Fault](err); ok {
		return f
	}
	f := &Fault{Node: node, Errno: uint16(syscall.EIO), Cause: err.Error()}
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG} {
		if errors.Is(err, errno) {
			f.Errno = uint16(errno)
		}
	}
	return f
}

// LosesData tells a failure of the storage from a mere refusal of what was asked.
func LosesData(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}
