package shuffle

import (
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/meter"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// drain drains this owner and the others that the request names. Each fsync on Lustre visits all of the
// file's objects, so there the owners only write back, and this one commits for all.
func (n *Node) drain(id proto.ID, req proto.DrainRequest) error {
	f := n.file(id)
	commits := f != nil && req.Depth == proto.Durable && len(req.Others) > 0 && n.onLustre()
	if commits {
		req.Depth = proto.WrittenBack
	}
	err := parallel.Each(append([]int{n.cfg.Node}, req.Others...), parallel.Peers, func(node int) error {
		if node != n.cfg.Node {
			return errorOf(proto.Ask(n.cfg.Wire, node, id, proto.Drain, proto.DrainRequest{Depth: req.Depth}))
		} else if f == nil {
			return nil // the home's first reply is still on its way, so this node holds nothing
		}
		err := f.owned.Drain(req.Depth == proto.Durable)
		if err == nil && req.Depth == proto.WrittenBack {
			err = f.inBacking(f.storage.WriteBack)
		}
		return err
	})
	if err == nil && commits {
		err = f.inBacking(f.storage.CommitForAll)
	}
	return err
}

// inBacking counts the time that a call takes, and makes its error stick.
func (f *file) inBacking(call func() error) error {
	began := time.Now()
	err := call()
	if f.meter.Add(counters.Counters{}, began, meter.InBacking); err != nil {
		return f.Fail(err)
	}
	return nil
}

func (n *Node) onLustre() bool { return n.cfg.Backing.Lustre() != nil }
