package shuffle

import (
	"cmp"
	"slices"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/wire"
)

const (
	// A node keeps the figures of its latest maxLarge files that were at least largeFile long.
	largeFile = 1 << 20
	maxLarge  = 256
	// maxListed keeps a snapshot within one message. A file takes its path and up to listedCost bytes.
	maxListed  = wire.MaxHead / 2
	listedCost = 400
)

func (f *file) stats() counters.FileStats {
	s := counters.FileStats{ID: uint64(f.id), Path: f.Info().Label(), Size: max(f.size.Load(), f.owned.Progress().Size)}
	s.Counters, s.First, s.Last = f.meter.Read()
	s.BytesSent, s.WritesClaimed = f.route.Sent(), f.claimed.Load()
	return s
}

// remember keeps the figures of a file that is no longer in use. It needs n.mu.
func (n *Node) remember(s counters.FileStats) {
	n.past.Add(s.Counters)
	if s.Size >= largeFile && s.Counters != (counters.Counters{}) {
		n.large = append(n.large[max(len(n.large)+1-maxLarge, 0):], s)
	}
}

// Stats returns a snapshot of the node.
func (n *Node) Stats() counters.Stats {
	s := counters.Stats{Memory: n.cfg.Memory, MemoryUsed: n.owner.MemoryUsed(), OpenFiles: int(n.inUse.Load()), SentTo: n.sender.SentTo()}
	n.mu.Lock()
	s.Total, s.Files = n.past, slices.Clone(n.large)
	for _, f := range n.files {
		s.Files = append(s.Files, f.stats())
		s.Total.Add(s.Files[len(s.Files)-1].Counters)
	}
	n.mu.Unlock()
	slices.SortFunc(s.Files, func(a, b counters.FileStats) int { return cmp.Or(a.First.Compare(b.First), cmp.Compare(a.ID, b.ID)) })
	room := maxListed
	for i, f := range slices.Backward(s.Files) {
		if room -= listedCost + len(f.Path); room < 0 {
			s.Files = s.Files[i+1:]
			break
		}
	}
	return s
}
