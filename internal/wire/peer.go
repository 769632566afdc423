package wire

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// A peer is what this node knows of another. It is made when one of them first speaks to the other.
type peer struct {
	e      *Endpoint
	node   int
	ctx    context.Context // ends with the peer or the endpoint; its cause is what calls return
	cancel context.CancelCauseFunc

	incarnation atomic.Pointer[string]
	trouble     atomic.Pointer[error] // why the last dial failed
	dials       atomic.Uint64
	client      atomic.Pointer[client]
	dialling    sync.Mutex // held while client is replaced
	connected   bool       // there has been a client; guarded by dialling

	awaited atomic.Int32 // calls and transfers that need it to make progress
	queries atomic.Int64 // asked of it so far
	silent  atomic.Int64 // ticks for which it has been needed and not heard
	watched atomic.Bool
	heard   atomic.Bool // it has replied, or begun a transfer, since the last tick
	called  atomic.Bool // it has made a call since the last tick
	left    atomic.Bool // it seems to have said goodbye, which a failed dial confirms
	pinging atomic.Bool
	dead    atomic.Bool

	queue callQueue

	mu sync.Mutex
	// This node as the caller.
	lastCall  uint64
	answered  []uint64 // calls whose replies the peer has not yet been told to forget
	kept      int      // the size of those replies
	pools     map[*Bulk]*pool
	failures  map[int]linkFailure
	stalls    int   // connections in a row that delivered nothing
	lastStall int64 // a tick
	// This node as the callee.
	inbound *connection // the latest that carries calls
	calls   map[uint64]*servedCall
	served  map[slotID]*servedSlot
}

// peer takes a node that checkNode accepts.
func (e *Endpoint) peer(node int) *peer {
	place := &e.peers[node-Supervisor]
	if place.Load() == nil {
		p := &peer{e: e, node: node}
		if p.ctx, p.cancel = context.WithCancelCause(e.ctx); !place.CompareAndSwap(nil, p) {
			p.cancel(nil)
		}
	}
	return place.Load()
}

func (p *peer) String() string {
	if p.node == Supervisor {
		return "lexfs run"
	}
	return fmt.Sprintf("node %d", p.node)
}

// put makes a map when it is first needed.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = value
}
