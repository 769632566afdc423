package checkpoint

import (
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/wire"
)

var (
	// To a checkpoint's home.
	methodJoin   = wire.NewMethod[joinRequest, joinReply]("checkpoint.join")
	methodHandIn = wire.NewMethod[handInRequest, nothing]("checkpoint.handIn")
	methodResize = wire.NewMethod[resizeRequest, resizeReply]("checkpoint.resize")
	methodLook   = wire.NewMethod[lookRequest, lookReply]("checkpoint.look")
	methodUnlink = wire.NewMethod[target, nothing]("checkpoint.unlink")
	methodList   = wire.NewMethod[target, listReply]("checkpoint.list")
	methodSettle = wire.NewMethod[target, nothing]("checkpoint.settle")
	methodForget = wire.NewMethod[target, nothing]("checkpoint.forget")
	// To any node.
	methodCollect    = wire.NewMethod[collectRequest, int64]("checkpoint.collect")
	methodSettleTree = wire.NewMethod[string, nothing]("checkpoint.settleTree")
)

// maxSpans keeps a message, with its prefix, within wire.MaxHead.
const maxSpans = 8192

// A key names a checkpoint: a rule, by its place in the rules file, and a final name.
type key struct {
	Array int
	File  string
}

// allRanks stands for the whole of a shared file of blocks.
const allRanks = -1

// A target names one block of a checkpoint.
type target struct {
	Key  key
	Rank int64
}

func (t target) about() target { return t }

// A writer is an open block file, as the home knows it.
type writer struct {
	Handle uint64 // unique on its node
	Ticket uint64 // the block that it last wrote to, or 0
	Mode   uint32 // 0 if it did not create the name
	Digits int
}

// A joinRequest comes before a handle's first write to a block, and its first after each hand-in.
type joinRequest struct {
	target
	Writer writer
}

type joinReply struct {
	Ticket  uint64
	Hidden  string
	Rivals  []int // other nodes that have writes to the block on their way
	Covered spans // what was written before, unless that is too scattered to send
	Size    int64
	Mode    uint32
}

// An ending says why a handle hands in its writes.
type ending uint8

const (
	paused    ending = iota // someone wants to see them
	closed                  // the application closed the file
	abandoned               // it did not get to
)

// A handInRequest tells the home of writes that their owners now have. Offsets are in the block.
type handInRequest struct {
	target
	Writer  writer
	Written spans
	Wrong   spans // of Written, the bytes of record markers that are not what the rule makes them
	Sum     description.Checksum
	Prefix  []byte
	Failure string
	Ending  ending
	Wait    bool // for publishing, if this completes the checkpoint
}

// A resizeRequest creates a block, truncates it, or both.
type resizeRequest struct {
	target
	Writer              writer
	Exclusive, Truncate bool
	Size                int64
}

type resizeReply struct {
	Ticket uint64 // of the block that the handle is now a writer of, if any
	Exists bool   // an exclusive create was refused
}

type lookRequest struct {
	target
	Writers bool // of a shared file, even if they cannot change its size
	Read    bool
	Probe   bool  // the read is only being tried
	Off, N  int64 // the part of the block to be read
}

// A lookReply says where the newest version of a block is. With neither Hidden nor Published there is none,
// though a shared file may exist all the same.
type lookReply struct {
	Exists  bool
	Size    int64 // of the file that the name stands for
	Mode    uint32
	Mtime   int64
	Writers []int // nodes with writes that are not handed in

	Hidden  string
	Whole   bool  // every byte has been written
	Covered spans // of the part to be read, up to Known
	Known   int64

	Published bool
	Ino       uint64
	Prefix    []byte
}

type listReply struct {
	Ranks  spans
	Digits int
}

// A collectRequest asks a node for the highest offset that its handles have written, and perhaps to hand in.
type collectRequest struct {
	target
	HandIn bool
}

type nothing struct{}
