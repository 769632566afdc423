package home

import (
	"math"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/process"
)

// MaxSpans keeps a message, with its prefix, within what the wire carries.
const MaxSpans = 8192

// A Key names a checkpoint: a rule, by its place in the rules file, and a final name.
type Key struct {
	Rule int
	File string
}

// AllRanks stands for the whole of a shared file of blocks.
const AllRanks = -1

// A Target names one block of a checkpoint.
type Target struct {
	Key  Key
	Rank int64
}

// About returns the target of any request that embeds one.
func (t Target) About() Target { return t }

// Unrelated is the New of a process that has nothing in common with the rank's last writer, if it had one.
const Unrelated = math.MaxInt16

// An Origin is what a node knows of the process that writes a block.
type Origin struct {
	Launch string       // empty unless a named launch has a rank for every block
	Line   []process.ID // the process, its parent, and so on up
	// New counts the processes at the start of Line that the rank's last writer on this node did not have in
	// its own: 0 if the same process has carried on, 1 for another child of the same parent, and so on.
	New      int
	Replaces bool // that last writer has exited
	Turn     int  // how many of the rank's blocks of this name the process has written before
}

// A RealFile is a file of the backing directory that has a block's name.
type RealFile struct {
	Path string
	Ino  uint64
}

// A RegisterRequest makes an open file one of a block's writers. It comes with the open if that creates or
// truncates the block, and otherwise before the first write. It comes again only to truncate, or to go on
// after a hand-in.
type RegisterRequest struct {
	Target
	Handle uint64 // unique on its node
	Ticket uint64 // of the block that the handle has registered for, or 0
	Origin Origin
	Mode   uint32
	Digits int
	Real   RealFile // which the block replaces, if any

	Create, Exclusive bool // only if the name does not exist
	Truncate          bool
	Size              int64
	Collected         bool // the rivals of an earlier reply have handed in
}

// A RegisterReply has no Ticket if the handle has not become a writer.
type RegisterReply struct {
	Ticket uint64
	Exists bool  // an exclusive create was refused
	Rivals []int // nodes with writes to the block on their way, which must be collected first
	Fresh  bool  // the request began the block

	Hidden  string
	Covered spans.Set // what was written before, unless that is too scattered to send
	Size    int64
	Mode    uint32
}

// A RefuseRequest tells of a write to a path that matches a rule's blocks and is none of them.
type RefuseRequest struct {
	Target
	Path, Cause string
}

// An Ending says why a writer hands in.
type Ending uint8

// All but Paused sign the writer off.
const (
	Paused Ending = iota // someone wants to see its writes
	Closed
	Killed // it did not get to close the file
)

// A HandInRequest tells the home of writes that their owners now have. Offsets are in the block.
type HandInRequest struct {
	Target
	Handle, Ticket uint64
	Written        spans.Set
	Wrong          spans.Set // of Written, the bytes that the rule fixes and that are not as it makes them
	Sums           description.Sums
	Prefix         []byte
	Private        spans.Set // the bytes of Prefix that were written
	Failure        string
	Ending         Ending
	Wait           bool // for publishing, if this completes the checkpoint
}

// A LookRequest asks what a block's name stands for.
type LookRequest struct {
	Target
	Writers bool // of a shared file, even if they cannot change its size
	Read    bool
	Off, N  int64  // the part of the block to be read
	Launch  string // the reader's, as in Origin
}

// A LookReply says where the newest version of a block is. With neither Hidden nor Published there is none,
// though a shared file may exist all the same.
type LookReply struct {
	Exists  bool
	Size    int64 // of the file that the name stands for
	Mode    uint32
	Mtime   int64
	Writers []int // nodes with writes that are not handed in
	Foreign bool  // there is only another launch's unpublished block, which the reader may not have

	Hidden  string
	Whole   bool      // every byte has been written
	Covered spans.Set // of the part to be read, up to Known
	Known   int64

	Published bool
	Ino       uint64
	Version   uint64 // changes whenever the file or its description does
	Prefix    []byte
}

// A ReadRequest tells the home what a reader has had of a published block.
type ReadRequest struct {
	Target
	Version uint64
	Read    spans.Set
	Sums    description.Sums
	Refused bool  // lexfs would not let it read
	Ranks   int64 // in the reader's launch, if that is known
}

// A ListReply has the ranks whose names exist.
type ListReply struct {
	Ranks  spans.Set
	Digits int
}

// A HeaderRequest brackets the time for which a final name is open for writing.
type HeaderRequest struct {
	Target
	Process process.ID
	Close   bool
	Wrote   bool
}

// Progress describes a checkpoint that is not yet published.
type Progress struct {
	File    string `json:"file"`
	Waiting string `json:"waiting"` // the ranks that it waits for, and why
	Closed  bool   `json:"closed"`  // every rank has written its block and closed it
}
