package proto

import (
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

// None is the request or the reply of a call that has none.
type None = wire.None

// About is a request that concerns one record.
type About[Req any] struct {
	ID  ID
	Req Req
}

func about[Req, Rep any](name string) wire.Method[About[Req], Rep] {
	return wire.NewMethod[About[Req], Rep]("shuffle." + name)
}

// Ask makes a call about a record.
func Ask[Req, Rep any](e *wire.Endpoint, node int, id ID, m wire.Method[About[Req], Rep], req Req) (Rep, error) {
	return m.Call(e, node, About[Req]{ID: id, Req: req})
}

// Serve registers the handler of a call that only the job's nodes may make.
func Serve[Req, Rep any](e *wire.Endpoint, m wire.Method[Req, Rep], handle func(from int, req Req) (Rep, error)) {
	m.Serve(e, func(from int, req Req) (rep Rep, err error) {
		if from == wire.Supervisor {
			return rep, ErrMalformed
		}
		return handle(from, req)
	})
}

// Calls to the home of an inode, which may have no record of it.
var (
	Open         = wire.NewMethod[OpenRequest, OpenReply]("shuffle.Open")
	Lookup       = wire.NewMethod[LookupRequest, LookupReply]("shuffle.Lookup")
	StoreInode   = wire.NewMethod[StoreRequest, None]("shuffle.StoreInode")
	SyncUnder    = wire.NewMethod[string, None]("shuffle.SyncUnder")
	AskCondition = wire.NewMethod[uint64, Condition]("shuffle.Condition")
	Moved        = wire.NewMethod[Move, None]("shuffle.Moved")
)

// Calls from a member to the home of a record. Package home says what each does.
var (
	Attach      = about[None, Info]("Attach")
	StartWatch  = about[Watch, Info]("Watch")
	Activate    = about[Progress, Info]("Activate")
	Close       = about[CloseRequest, None]("Close")
	Release     = about[Opens, None]("Release")
	Resume      = about[None, None]("Resume")
	Size        = wire.NewQuery[About[None], SizeReply]("shuffle.Size")
	Store       = about[bool, None]("Store")
	Reshape     = about[Change, None]("Reshape")
	BeginAppend = about[None, int64]("BeginAppend")
	EndAppend   = about[None, None]("EndAppend")
	Fail        = about[Fault, None]("Fail")
	Interrupt   = about[bool, None]("Interrupt")
	Retire      = about[None, None]("Retire")
)

// Calls from a home to a member. The interface home.Members says what each does.
var (
	Notify  = wire.NewMethod[Info, None]("shuffle.Notify")
	Changed = wire.NewMethod[Info, None]("shuffle.Changed")
	Freeze  = wire.NewMethod[Info, Progress]("shuffle.Freeze")
	Thaw    = wire.NewMethod[Info, None]("shuffle.Thaw")
	Alter   = wire.NewMethod[Change, Measure]("shuffle.Alter")
	Collect = about[time.Duration, Progress]("Collect")
	End     = wire.NewQuery[About[None], Progress]("shuffle.End")
	Drain   = about[DrainRequest, None]("Drain")
	Trim    = about[int64, bool]("Trim")
	Forget  = about[None, None]("Forget")
)

// Calls between an opener and an owner. The head of each bulk transfer is a Message.
var (
	Write = wire.NewBulk("shuffle.Write")
	Read  = wire.NewBulk("shuffle.Read")
	// WriteBatch has connections of its own, because a Write or a Read may be waiting for it.
	WriteBatch = wire.NewBulk("shuffle.WriteBatch")

	Reserve = about[Room, bool]("Reserve")
	Claim   = wire.NewMethod[ClaimRequest, bool]("shuffle.Claim")
	Unclaim = about[uint64, None]("Unclaim")
	Recall  = about[uint64, None]("Recall")
)

// Calls from an owner to a keeper.
var (
	KeeperBytes = wire.NewBulk("shuffle.KeeperBytes")
	KeeperCall  = wire.NewMethod[KeeperRequest, None]("shuffle.KeeperCall")
)

// OpenRequest makes its sender a member of an inode's record.
type OpenRequest struct {
	Ino        uint64
	Path, Name string
	Placement  layout.Placement // used if this is the first open
	Seen       Measure
	Unmeasured bool   // Seen is not set, because a size is dear: the home has one node measure for all
	Clock      uint64 // the latest that the opener had heard of the home's clock before it took Seen
	Access     int    // of the opener's descriptor
	Writes     bool
	Blocks     bool
	Watch      Watch
	Creates    bool // the open would have made the file or emptied it
	Truncates  bool // O_TRUNC
	Touched    bool // the file's time fell within the open, which has probably made it
}

// Watch says which changes a member wants to hear of.
type Watch uint8

// The ways to watch. Package shuffle says what each means.
const (
	WatchNever Watch = iota
	WatchIfFew
	WatchAlways
)

// Condition is what a home knows of a file.
type Condition struct {
	Opens  Opens
	Whole  bool // it has no error, and all who changed it have closed it and were not killed
	Synced bool // it has no error and no killed writer, and is durable though its writers have it open
}

// OpenReply and LookupReply carry the home's clock, which ticks whenever one of its backing files
// changes. It lets a node tell whether its own stat could have missed a flush.
type OpenReply struct {
	Info  Info
	Clock uint64
	// These spare a new file two calls: the home has done what Attach would, and what O_TRUNC asks.
	Attached, Truncated bool
	// MayHaveMoved says that a rename or an unlink may have come between the backing's open and this call.
	MayHaveMoved bool
}

// LookupRequest has a Path if its sender has not asked the backing for the size, and would rather not.
type LookupRequest struct {
	Ino  uint64
	Path string
}

// LookupReply is what a home adds to a stat of the backing file.
type LookupReply struct {
	Buffered       bool // the backing file lags behind Size
	Size, Modified int64
	Writers        bool
	Clock, Changed uint64      // the backing file has not changed since the clock read Changed
	Attributes     *Attributes // set if the home has asked the backing on the sender's behalf
}

// Attributes are what Lustre keeps with a file's objects. Times are in nanoseconds since 1970.
type Attributes struct{ Size, Blocks, Accessed, Modified, Changed int64 }

// DrainRequest goes to one owner, which passes it on to the Others.
type DrainRequest struct {
	Depth  Depth
	Others []int
}

// Depth is how far a drain takes the bytes.
type Depth uint8

// The depths.
const (
	Visible     Depth = iota // to other nodes
	WrittenBack              // to Lustre's servers, for another node to commit
	Durable
)

// StoreRequest asks for a drain, or for a sync if Durable.
type StoreRequest struct {
	Ino     uint64
	Durable bool
}

// Move is a new name for a file; or, if From is set, for a directory.
type Move struct {
	Ino      uint64
	From, To string // To is empty for a name that was removed
	Flags    uint
}

// CloseRequest reports that a handle which wrote was closed.
type CloseRequest struct {
	Progress Progress // Idle if no other handle of that node has unclosed writes
	Drain    bool     // drain the file, if no other node has any either
	Drained  bool     // the node has flushed what it holds itself
}

// Opens counts a node's calls of Open, and those of them that were for writing.
type Opens struct{ All, Writers int }

// SizeReply has the exact size in its Info.
type SizeReply struct {
	Info     Info
	Modified int64
}

// Change is something done to the backing file as a whole, through one node's descriptor.
type Change struct {
	ID        ID
	Ino       uint64
	Kind      ChangeKind
	Mode      uint32
	Off, Size int64
}

// ChangeKind says which.
type ChangeKind int

// The kinds of Change. After each the file is measured.
const (
	ChangeNothing ChangeKind = iota
	ChangeSize               // ftruncate to Size
	ChangeRange              // fallocate Size bytes at Off, with a Mode that alters bytes
	ChangeTime
)

// Unchanged, as the size in a Trim, says that the backing file is not about to be changed.
const Unchanged = -1

// Room is the first Len bytes of an extent.
type Room struct {
	Extent int64
	Len    int
}

// ClaimRequest claims the runs of an encoded Message. Serial tells one node's claims apart.
type ClaimRequest struct {
	Serial  uint64
	Message []byte
}

// KeeperRequest asks a keeper to use its descriptor of an inode.
type KeeperRequest struct {
	Ino uint64
	Op  KeeperOp
}

// KeeperOp names a method of backing.File.
type KeeperOp int

// The methods that need no payload.
const (
	KeeperSync KeeperOp = iota
	KeeperFlush
	KeeperDropCache
	KeeperCommit
)
