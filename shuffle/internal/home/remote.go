package home

import (
	"time"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// This file connects a home to the wire. The rest of the package does not know of it.

type none = proto.None

func errorOf(_ none, err error) error { return err }

func serveRecord[Req, Rep any](e *wire.Endpoint, h *Home, m wire.Method[proto.About[Req], Rep], handle func(r *Record, from int, req Req) (Rep, error)) {
	proto.Serve(e, m, func(from int, a proto.About[Req]) (rep Rep, err error) {
		r, err := h.Record(a.ID)
		if err != nil {
			return rep, err
		}
		return handle(r, from, a.Req)
	})
}

// Serve registers the calls to this home with the wire.
func (h *Home) Serve(e *wire.Endpoint) {
	type record = *Record
	proto.Serve(e, proto.Open, h.Open)
	proto.Serve(e, proto.StoreInode, func(_ int, req proto.StoreRequest) (none, error) { return none{}, h.StoreInode(req) })
	proto.Serve(e, proto.SyncUnder, func(_ int, dir string) (none, error) { return none{}, h.SyncUnder(dir) })
	proto.Serve(e, proto.AskCondition, func(_ int, ino uint64) (proto.Condition, error) { return h.Condition(ino) })
	serveRecord(e, h, proto.Attach, func(r record, from int, _ none) (proto.Info, error) { return r.Attach(from) })
	serveRecord(e, h, proto.StartWatch, record.Watch)
	serveRecord(e, h, proto.Activate, record.Activate)
	serveRecord(e, h, proto.Close, func(r record, from int, req proto.CloseRequest) (none, error) { return none{}, r.Close(from, req) })
	serveRecord(e, h, proto.Release, func(r record, from int, o proto.Opens) (none, error) { return none{}, r.Release(from, o) })
	serveRecord(e, h, proto.Size, func(r record, from int, _ none) (proto.SizeReply, error) { return r.Size(from) })
	serveRecord(e, h, proto.Store, func(r record, from int, durable bool) (none, error) { return none{}, r.StoreFor(from, durable) })
	serveRecord(e, h, proto.Reshape, func(r record, from int, c proto.Change) (none, error) { return none{}, r.Reshape(from, c) })
	serveRecord(e, h, proto.BeginAppend, func(r record, _ int, _ none) (int64, error) { return r.BeginAppend() })
	serveRecord(e, h, proto.EndAppend, func(r record, _ int, _ none) (none, error) { return none{}, r.EndAppend() })
	serveRecord(e, h, proto.Resume, func(r record, from int, _ none) (none, error) { return none{}, r.Resume(from) })
	serveRecord(e, h, proto.Fail, func(r record, _ int, cause proto.Fault) (none, error) { _ = r.Fail(&cause); return none{}, nil })
	serveRecord(e, h, proto.Interrupt, func(r record, _ int, stopped bool) (none, error) { return none{}, r.Interrupt(stopped) })
	serveRecord(e, h, proto.Retire, func(r record, _ int, _ none) (none, error) { r.Retire(); return none{}, nil })
}

// Remote is Members over the wire.
type Remote struct{ Wire *wire.Endpoint }

func (m Remote) Notify(node int, i proto.Info) error {
	return errorOf(proto.Notify.Call(m.Wire, node, i))
}
func (m Remote) Thaw(node int, i proto.Info) error { return errorOf(proto.Thaw.Call(m.Wire, node, i)) }

func (m Remote) Changed(node int, i proto.Info) error {
	return errorOf(proto.Changed.Call(m.Wire, node, i))
}

func (m Remote) Freeze(node int, i proto.Info) (proto.Progress, error) {
	return proto.Freeze.Call(m.Wire, node, i)
}

func (m Remote) Alter(node int, c proto.Change) (proto.Measure, error) {
	return proto.Alter.Call(m.Wire, node, c)
}

func (m Remote) Collect(node int, id proto.ID, patience time.Duration) (proto.Progress, error) {
	return proto.Ask(m.Wire, node, id, proto.Collect, patience)
}

func (m Remote) End(node int, id proto.ID) (proto.Progress, error) {
	return proto.Ask(m.Wire, node, id, proto.End, none{})
}

func (m Remote) Drain(owners []int, id proto.ID, durable bool) error {
	req := proto.DrainRequest{Others: owners[1:]}
	if durable {
		req.Depth = proto.Durable
	}
	return errorOf(proto.Ask(m.Wire, owners[0], id, proto.Drain, req))
}

func (m Remote) Trim(node int, id proto.ID, size int64) (bool, error) {
	return proto.Ask(m.Wire, node, id, proto.Trim, size)
}

func (m Remote) Forget(node int, id proto.ID) error {
	return errorOf(proto.Ask(m.Wire, node, id, proto.Forget, none{}))
}
