package shuffle

import (
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/home"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// This file connects the three roles to the wire.

type none = proto.None

func serve[Req, Rep any](n *Node, m wire.Method[Req, Rep], handle func(from int, req Req) (Rep, error)) {
	m.Serve(n.cfg.Wire, func(from int, req Req) (rep Rep, err error) {
		if from == wire.Supervisor {
			return rep, proto.ErrMalformed
		}
		return handle(from, req)
	})
}

// askHome calls the home of a file.
func askHome[Req, Rep any](f *file, m wire.Method[proto.About[Req], Rep], req Req) (Rep, error) {
	return ask(f.node.cfg.Wire, f.id.Home(f.node.cfg.Nodes), f.id, m, req)
}

func ask[Req, Rep any](e *wire.Endpoint, node int, id proto.ID, m wire.Method[proto.About[Req], Rep], req Req) (Rep, error) {
	return m.Call(e, node, proto.About[Req]{ID: id, Req: req})
}

func serveRecord[Req, Rep any](n *Node, m wire.Method[proto.About[Req], Rep], handle func(r *home.Record, from int, req Req) (Rep, error)) {
	serve(n, m, func(from int, a proto.About[Req]) (rep Rep, err error) {
		r, err := n.home.Record(a.ID)
		if err != nil {
			return rep, err
		}
		return handle(r, from, a.Req)
	})
}

func (n *Node) serveHome() {
	type record = *home.Record
	serve(n, proto.Open, n.home.Open)
	serve(n, proto.Lookup, n.serveLookup)
	serve(n, proto.StoreInode, func(_ int, req proto.StoreRequest) (none, error) { return none{}, n.home.StoreInode(req) })
	serve(n, proto.SyncUnder, func(_ int, dir string) (none, error) { return none{}, n.home.SyncUnder(dir) })
	serve(n, proto.AskCondition, func(_ int, ino uint64) (proto.Condition, error) { return n.home.Condition(ino) })
	serve(n, proto.Moved, n.moved)
	serveRecord(n, proto.Attach, func(r record, from int, _ none) (proto.Info, error) { return r.Attach(from) })
	serveRecord(n, proto.StartWatch, record.Watch)
	serveRecord(n, proto.Activate, record.Activate)
	serveRecord(n, proto.Close, func(r record, from int, req proto.CloseRequest) (none, error) { return none{}, r.Close(from, req) })
	serveRecord(n, proto.Release, func(r record, from int, o proto.Opens) (none, error) { return none{}, r.Release(from, o) })
	serveRecord(n, proto.Size, func(r record, from int, _ none) (proto.SizeReply, error) { return r.Size(from) })
	serveRecord(n, proto.Store, func(r record, from int, durable bool) (none, error) { return none{}, r.StoreFor(from, durable) })
	serveRecord(n, proto.Reshape, func(r record, from int, c proto.Change) (none, error) { return none{}, r.Reshape(from, c) })
	serveRecord(n, proto.BeginAppend, func(r record, _ int, _ none) (int64, error) { return r.BeginAppend() })
	serveRecord(n, proto.EndAppend, func(r record, _ int, _ none) (none, error) { return none{}, r.EndAppend() })
	serveRecord(n, proto.Fail, func(r record, _ int, cause proto.Fault) (none, error) { _ = r.Fail(&cause); return none{}, nil })
	serveRecord(n, proto.Interrupt, func(r record, _ int, stopped bool) (none, error) { return none{}, r.Interrupt(stopped) })
	serveRecord(n, proto.Retire, func(r record, _ int, _ none) (none, error) { r.Retire(); return none{}, nil })
}

// members is home.Members over the wire.
type members struct{ wire *wire.Endpoint }

func errorOf(_ none, err error) error { return err }

func (m members) Notify(node int, i proto.Info) error {
	return errorOf(proto.Notify.Call(m.wire, node, i))
}
func (m members) Thaw(node int, i proto.Info) error { return errorOf(proto.Thaw.Call(m.wire, node, i)) }

func (m members) Changed(node int, i proto.Info) error {
	return errorOf(proto.Changed.Call(m.wire, node, i))
}

func (m members) Freeze(node int, i proto.Info) (proto.Progress, error) {
	return proto.Freeze.Call(m.wire, node, i)
}

func (m members) Alter(node int, c proto.Change) (proto.Measure, error) {
	return proto.Alter.Call(m.wire, node, c)
}

func (m members) Collect(node int, id proto.ID, patience time.Duration) (proto.Progress, error) {
	return ask(m.wire, node, id, proto.Collect, patience)
}

func (m members) End(node int, id proto.ID) (proto.Progress, error) {
	return ask(m.wire, node, id, proto.End, none{})
}

func (m members) Drain(owners []int, id proto.ID, durable bool) error {
	req := proto.DrainRequest{Others: owners[1:]}
	if durable {
		req.Depth = proto.Durable
	}
	return errorOf(ask(m.wire, owners[0], id, proto.Drain, req))
}

func (m members) Trim(node int, id proto.ID, size int64) (bool, error) {
	return ask(m.wire, node, id, proto.Trim, size)
}

func (m members) Forget(node int, id proto.ID) error {
	return errorOf(ask(m.wire, node, id, proto.Forget, none{}))
}

func serveFile[Req, Rep any](n *Node, m wire.Method[proto.About[Req], Rep], handle func(f *file, from int, req Req) (Rep, error)) {
	serve(n, m, func(from int, a proto.About[Req]) (rep Rep, err error) {
		if f := n.file(a.ID); f != nil {
			return handle(f, from, a.Req)
		}
		return rep, nil // the home's first reply is still on its way, so this node holds nothing
	})
}

func (n *Node) serveMember() {
	serve(n, proto.Notify, func(_ int, i proto.Info) (none, error) { return none{}, n.notified(i, false) })
	serve(n, proto.Thaw, func(_ int, i proto.Info) (none, error) { return none{}, n.notified(i, true) })
	serve(n, proto.Changed, func(_ int, i proto.Info) (none, error) { return none{}, n.tellChanged(i) })
	serve(n, proto.Freeze, n.freeze)
	serve(n, proto.Alter, n.alter)
	serveFile(n, proto.Collect, func(f *file, _ int, patience time.Duration) (proto.Progress, error) { return f.collect(patience) })
	serveFile(n, proto.End, func(f *file, _ int, _ none) (proto.Progress, error) { return f.end(), nil })
	serve(n, proto.Drain, func(_ int, a proto.About[proto.DrainRequest]) (none, error) { return none{}, n.drain(a.ID, a.Req) })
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
	serve(n, proto.Claim, func(from int, req proto.ClaimRequest) (bool, error) {
		var m proto.Message
		f, _, err := n.receive(req.Message, &m)
		return err == nil && f.owned.Claim(from, req.Serial, &m), err
	})
	serveFile(n, proto.Unclaim, func(f *file, from int, serial uint64) (none, error) {
		f.owned.Unclaim(from, serial)
		return none{}, nil
	})
	serve(n, proto.Reserve, func(_ int, a proto.About[proto.Room]) (bool, error) {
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
	case packed != t.Len || t.From == wire.Supervisor:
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
		i, err := ask(n.cfg.Wire, id.Home(n.cfg.Nodes), id, proto.Attach, none{})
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
