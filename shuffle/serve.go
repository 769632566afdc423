package shuffle

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// This file connects the member and the owner to the wire.

type none = proto.None

// askHome calls the home of a file.
func askHome[Req, Rep any](f *file, m wire.Method[proto.About[Req], Rep], req Req) (Rep, error) {
	return proto.Ask(f.node.cfg.Wire, f.id.Home(f.node.cfg.Nodes), f.id, m, req)
}

func errorOf(_ none, err error) error { return err }

func serveFile[Req, Rep any](n *Node, m wire.Method[proto.About[Req], Rep], handle func(f *file, from int, req Req) (Rep, error)) {
	proto.Serve(n.cfg.Wire, m, func(from int, a proto.About[Req]) (rep Rep, err error) {
		if f := n.file(a.ID); f != nil {
			return handle(f, from, a.Req)
		}
		return rep, nil // the home's first reply is still on its way, so this node holds nothing
	})
}

func (n *Node) serveMember() {
	proto.Serve(n.cfg.Wire, proto.Notify, func(_ int, i proto.Info) (none, error) { return none{}, n.notified(i, false) })
	proto.Serve(n.cfg.Wire, proto.Thaw, func(_ int, i proto.Info) (none, error) { return none{}, n.notified(i, true) })
	proto.Serve(n.cfg.Wire, proto.Changed, func(_ int, i proto.Info) (none, error) { return none{}, n.tellChanged(i) })
	proto.Serve(n.cfg.Wire, proto.Freeze, n.freeze)
	proto.Serve(n.cfg.Wire, proto.Alter, n.alter)
	serveFile(n, proto.Collect, func(f *file, _ int, patience time.Duration) (proto.Progress, error) { return f.collect(patience) })
	serveFile(n, proto.End, func(f *file, _ int, _ none) (proto.Progress, error) { return f.end(), nil })
	proto.Serve(n.cfg.Wire, proto.Drain, func(_ int, a proto.About[proto.DrainRequest]) (none, error) { return none{}, n.drain(a.ID, a.Req) })
	serveFile(n, proto.Trim, func(f *file, _ int, size int64) (bool, error) {
		if err := f.owned.Trim(size); err != nil {
			return false, err
		}
		return f.attached.CompareAndSwap(attached, detached), nil
	})
	serveFile(n, proto.Forget, func(f *file, _ int, _ none) (none, error) { return none{}, f.forget() })
	serveFile(n, proto.Recall, func(f *file, _ int, serial uint64) (none, error) { return none{}, f.giveUpClaim(serial) })
}

func (n *Node) serveOwner() {
	for _, bulk := range []*wire.Bulk{proto.Write, proto.WriteBatch, proto.Read} {
		bulk.Serve(n.cfg.Wire, n.serveTransfer)
	}
	proto.Serve(n.cfg.Wire, proto.Claim, func(from int, req proto.ClaimRequest) (bool, error) {
		var m proto.Message
		f, _, err := n.receive(req.Message, &m)
		return err == nil && f.owned.Claim(from, req.Serial, &m), err
	})
	serveFile(n, proto.Unclaim, func(f *file, from int, serial uint64) (none, error) {
		f.owned.Unclaim(from, serial)
		return none{}, nil
	})
	proto.Serve(n.cfg.Wire, proto.Reserve, func(_ int, a proto.About[proto.Room]) (bool, error) {
		f, err := n.attach(a.ID)
		if err != nil {
			return false, err
		}
		return f.owned.Reserve(a.Req)
	})
}

var messages = sync.Pool{New: func() any { return new(proto.Message) }}

func (n *Node) serveTransfer(t *wire.Transfer) (wire.Reply, error) {
	m := messages.Get().(*proto.Message)
	defer messages.Put(m)
	f, packed, err := n.receive(t.Head, m)
	switch {
	case err != nil:
		return wire.Reply{}, err
	case packed != t.Len || packed > proto.MaxPayload || t.From == wire.Supervisor:
		return wire.Reply{}, proto.ErrMalformed
	case t.Fetch:
		end, err := f.owned.Read(m, t)
		if err != nil {
			err = proto.AsFault(n.cfg.Node, err)
		}
		return wire.Reply{int64(packed), end}, err
	}
	done, end, err := f.owned.Write(t.From, m, t)
	return wire.Reply{int64(done), end}, err
}

// receive decodes a message for this owner, and returns its file and the number of its packed bytes.
func (n *Node) receive(head []byte, m *proto.Message) (*file, int, error) {
	id, err := proto.IDOf(head)
	if err != nil {
		return nil, 0, err
	}
	f, err := n.attach(id)
	if err != nil {
		return nil, 0, err
	}
	packed, err := m.Decode(head, f.extent)
	for i := 0; i < len(m.Fragments) && err == nil; i++ {
		if f.Info().Owner(m.Fragments[i].Extent) != n.cfg.Node {
			err = proto.ErrMalformed
		}
	}
	return f, packed, err
}

// attach returns a file once its home knows that this node is one of its owners.
func (n *Node) attach(id proto.ID) (*file, error) {
	if f := n.file(id); f != nil && f.attached.Load() == attached {
		return f, nil
	}
	return n.attaching.Do(id, func() (*file, error) {
		if f := n.file(id); f != nil && f.attached.Load() == attached {
			return f, nil
		}
		i, err := proto.Ask(n.cfg.Wire, id.Home(n.cfg.Nodes), id, proto.Attach, none{})
		if err != nil {
			return nil, err
		}
		f, err := n.learn(i)
		if err == nil {
			f.attached.Store(attached)
		}
		return f, err
	})
}
