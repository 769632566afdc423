// Package transfer takes the fragments of a read, a write or a claim from an opener to their owners.
//
// It takes no lock. A Transfer belongs to one goroutine, and a Route is safe for concurrent use.
package transfer

import (
	"slices"
	"sync/atomic"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// Sender is one node's end of all its transfers.
type Sender struct {
	node   int
	wire   *wire.Endpoint
	sentTo []atomic.Int64
}

// NewSender returns the sender of one of a job's nodes.
func NewSender(e *wire.Endpoint, node, nodes int) *Sender {
	return &Sender{node: node, wire: e, sentTo: make([]atomic.Int64, nodes)}
}

// SentTo returns the bytes written to each other node.
func (s *Sender) SentTo() map[int]int64 {
	all := map[int]int64{}
	for node := range s.sentTo {
		if sent := s.sentTo[node].Load(); sent > 0 {
			all[node] = sent
		}
	}
	return all
}

// Route is the way from one node to the owners of one file.
type Route struct {
	sender    *Sender
	info      func() *proto.Info
	meter     *meter.Meter
	extent    int64
	writtenTo []atomic.Uint32 // a bit for each owner
	sent      atomic.Int64
	crowded   atomic.Bool // an owner is short of memory, so writes ask for room first
}

// NewRoute returns the route of the file whose placement info gives.
func (s *Sender) NewRoute(info func() *proto.Info, m *meter.Meter) *Route {
	return &Route{sender: s, info: info, meter: m, extent: info().Placement.Extent, writtenTo: make([]atomic.Uint32, (len(s.sentTo)+31)/32)}
}

// Sent returns the bytes written to other nodes.
func (r *Route) Sent() int64 { return r.sent.Load() }

// NoteWrittenTo follows each write that an owner has taken, so that drains need ask only those owners.
func (r *Route) NoteWrittenTo(owner int) {
	if word, bit := &r.writtenTo[owner/32], uint32(1)<<(owner%32); word.Load()&bit == 0 {
		word.Or(bit)
	}
}

// WrittenTo returns a bit for each such owner, or nil if there is none.
func (r *Route) WrittenTo() (owners []byte) {
	for i := range r.writtenTo {
		w := r.writtenTo[i].Load()
		owners = append(owners, byte(w), byte(w>>8), byte(w>>16), byte(w>>24))
	}
	if !slices.ContainsFunc(owners, func(b byte) bool { return b != 0 }) {
		return nil
	}
	return owners
}

// ClearWrittenTo is for when the home has been told of them, and no write is on its way.
func (r *Route) ClearWrittenTo() {
	for i := range r.writtenTo {
		r.writtenTo[i].Store(0)
	}
}
