package shuffle

import (
	"fmt"
	"syscall"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

// nobody stands for no node.
const nobody = -1

// info is what a home tells the members of a file. Messages may overtake one another, so each carries
// all of it, and the highest version wins.
type info struct {
	ID, Ino    uint64 // the id is never reused, and names the home
	Version    uint64
	Path, Name string // Name, if set, is what users call the file
	Placement  layout.Placement

	Epoch uint64 // changes when bytes are cut off or changed from outside
	Floor int64  // the size of the backing file when the epoch began
	Size  int64  // the file is at least this long

	Reader, Writer int // the nodes that keep a descriptor of each kind

	// Quiet is a lease: nobody is writing, and the home will say so before anybody does. So Size is
	// exact, and what was read stays true.
	Quiet bool
	// Stored says that no owner holds dirty bytes.
	Stored bool

	// A session file falls back to posix in two steps: writers stop batching, then owners stop checking.
	Unbatched, Unchecked bool

	Fault *fault
}

func (i *info) label() string {
	if i.Name != "" {
		return i.Name
	}
	return i.Path
}

type none struct{}

// progress is what a writer hands in, or an owner reports.
type progress struct {
	Idle     bool // the writer has nothing on its way, and will ask the home before it writes again
	Epoch    uint64
	Size     int64
	Modified int64 // in nanoseconds since 1970
}

// Calls that any node may get.
const (
	callOpen       = nodeCall[openRequest, info](64)
	callLookup     = nodeCall[uint64, lookupReply](65)
	callStoreInode = nodeCall[storeInodeRequest, none](66)
	callSyncUnder  = nodeCall[string, none](67)
	callMoved      = nodeCall[move, none](68)
	callNotice     = nodeCall[info, none](69)
	callFreeze     = nodeCall[info, progress](70)
	callChange     = nodeCall[change, measure](71)
)

// Calls from a member of a file to its home.
const (
	homeAttach     = homeCall[none, info](80)
	homeRelease    = homeCall[bool, none](81)
	homeActivate   = homeCall[none, info](82)
	homeClean      = homeCall[progress, bool](83)
	homeSize       = homeCall[none, sizeReply](84)
	homeGrew       = homeCall[progress, none](85)
	homeStore      = homeCall[bool, none](86)
	homeReshape    = homeCall[change, none](87)
	homeAppend     = homeCall[none, int64](88)
	homeAppended   = homeCall[none, none](89)
	homeEndSession = homeCall[uint32, none](90)
	homeFallBack   = homeCall[none, none](91)
	homeFail       = homeCall[fault, none](92)
	homeInterrupt  = homeCall[none, none](93)
	homeRetire     = homeCall[none, none](94)
)

// Calls from a home to a member.
const (
	memberCollect = memberCall[time.Duration, progress](100)
	memberHigh    = memberCall[none, progress](101)
	memberDrain   = memberCall[bool, none](102)
	memberTrim    = memberCall[int64, none](103)
	memberThaw    = memberCall[none, none](104)
	memberForgive = memberCall[map[int]uint32, none](105)
	memberForget  = memberCall[none, none](106)
)

// Calls with a payload.
const (
	methodWrite wire.ID = 110 + iota
	methodRead
	methodKeeper
)

func (n *Node) serve() {
	callOpen.serve(n, n.openRecord)
	callLookup.serve(n, n.lookup)
	callStoreInode.serve(n, n.storeInode)
	callSyncUnder.serve(n, func(_ int, dir string) (none, error) { return none{}, n.syncUnder(dir) })
	callMoved.serve(n, n.moved)
	callNotice.serve(n, n.notice)
	callFreeze.serve(n, n.freeze)
	callChange.serve(n, n.change)

	homeAttach.serve(n, (*record).attach)
	homeRelease.serve(n, (*record).release)
	homeActivate.serve(n, (*record).activate)
	homeClean.serve(n, (*record).clean)
	homeSize.serve(n, (*record).tellSize)
	homeGrew.serve(n, (*record).grew)
	homeStore.serve(n, func(r *record, _ int, durable bool) (none, error) { return none{}, r.store(durable) })
	homeReshape.serve(n, func(r *record, from int, c change) (none, error) { return none{}, r.reshape(from, c) })
	homeAppend.serve(n, (*record).beginAppend)
	homeAppended.serve(n, (*record).endAppend)
	homeEndSession.serve(n, (*record).endSession)
	homeFallBack.serve(n, (*record).fallBack)
	homeFail.serve(n, func(r *record, _ int, cause fault) (none, error) { _ = r.fail(&cause); return none{}, nil })
	homeInterrupt.serve(n, (*record).interrupt)
	homeRetire.serve(n, func(r *record, _ int, _ none) (none, error) { r.retire(); return none{}, nil })

	memberCollect.serve(n, (*file).collect)
	memberHigh.serve(n, func(f *file, _ none) (progress, error) { return f.owned.progress(), nil })
	memberDrain.serve(n, func(f *file, durable bool) (none, error) { return none{}, f.drain(durable) })
	memberTrim.serve(n, func(f *file, size int64) (none, error) { return none{}, f.trim(size) })
	memberThaw.serve(n, func(f *file, _ none) (none, error) { f.thaw(); return none{}, nil })
	memberForgive.serve(n, func(f *file, ended map[int]uint32) (none, error) { f.forgive(ended); return none{}, nil })
	memberForget.serve(n, func(f *file, _ none) (none, error) { return none{}, f.forget() })

	n.cfg.Wire.Handle(methodWrite, wire.Data, n.serveWrite)
	n.cfg.Wire.Handle(methodRead, wire.Data, n.serveRead)
	n.cfg.Wire.Handle(methodKeeper, wire.Backing, n.serveKeeper)
}

type nodeCall[Req, Rep any] wire.ID

func (c nodeCall[Req, Rep]) ask(n *Node, to int, req Req) (Rep, error) {
	return wire.Ask[Req, Rep](n.cfg.Wire, to, wire.ID(c), req)
}

func (c nodeCall[Req, Rep]) serve(n *Node, handle func(from int, req Req) (Rep, error)) {
	wire.Serve(n.cfg.Wire, wire.ID(c), func(from int, req Req) (rep Rep, err error) {
		if !n.isNode(from) {
			return rep, errMalformed
		}
		return handle(from, req)
	})
}

func (n *Node) isNode(node int) bool { return node >= 0 && node < n.cfg.Nodes }

// about is a request that concerns one file.
type about[Req any] struct {
	ID  uint64
	Req Req
}

type homeCall[Req, Rep any] wire.ID

func (c homeCall[Req, Rep]) ask(n *Node, id uint64, req Req) (Rep, error) {
	return nodeCall[about[Req], Rep](c).ask(n, n.homeOfID(id), about[Req]{id, req})
}

func (c homeCall[Req, Rep]) serve(n *Node, handle func(r *record, from int, req Req) (Rep, error)) {
	nodeCall[about[Req], Rep](c).serve(n, func(from int, a about[Req]) (rep Rep, err error) {
		r := n.homes.byID(a.ID)
		if r == nil {
			return rep, errRetired
		}
		return handle(r, from, a.Req)
	})
}

type memberCall[Req, Rep any] wire.ID

func (c memberCall[Req, Rep]) ask(r *record, to int, req Req) (Rep, error) {
	return nodeCall[about[Req], Rep](c).ask(r.node, to, about[Req]{r.id, req})
}

// tell makes the call to several members at once.
func (c memberCall[Req, Rep]) tell(r *record, nodes []int, req Req) error {
	return each(nodes, peersAtOnce, func(to int) error { _, err := c.ask(r, to, req); return err })
}

func (c memberCall[Req, Rep]) serve(n *Node, handle func(f *file, req Req) (Rep, error)) {
	nodeCall[about[Req], Rep](c).serve(n, func(_ int, a about[Req]) (rep Rep, err error) {
		f := n.file(a.ID)
		if f == nil {
			return rep, nil // the home's first reply is still on its way, so this node holds nothing
		}
		return handle(f, a.Req)
	})
}

var (
	errMalformed = fmt.Errorf("malformed request from a peer: %w", syscall.EINVAL)
	errRetired   = fmt.Errorf("the file is no longer in use: %w", syscall.EIDRM)
)
