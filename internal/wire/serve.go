package wire

import (
	"context"
	"fmt"
	"net"
	"sync"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	grpcpeer "google.golang.org/grpc/peer"
)

const maxIdleWorkers = 16

// An inbound is a connection from a peer that has passed the handshake.
type inbound struct {
	net.Addr // it travels through gRPC as the connection's remote address
	socket   net.Conn
	peer     *peer
	lane     Lane
	dial     uint64 // higher on the peer's later connections
	ctx      context.Context
	drop     context.CancelFunc

	mu      sync.Mutex
	stream  grpc.ServerStream // nil before and after it is served
	sending mem.BufferSlice
}

// A session is the called side of one lane from one peer. It outlives its connections.
type session struct {
	mu      sync.Mutex
	current *inbound
	slots   []record
}

// A record is the latest call in one of the caller's slots.
type record struct {
	seq     uint64
	via     *inbound // the newest connection that brought it, where the reply must go
	running bool
	reply   []byte // nil if it had a payload
}

// attach makes in the session's connection, unless the peer has already dialled again.
func (s *session) attach(in *inbound) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil || s.current.dial < in.dial {
		s.current, in = in, s.current
	}
	if in != nil {
		in.drop()
	}
}

// admit decides whether a request is run, answered from the record, or ignored.
func (s *session) admit(h frameHeader, in *inbound) (run bool, reply []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if missing := int(h.slot) + 1 - len(s.slots); missing > 0 {
		s.slots = append(s.slots, make([]record, missing)...)
	}
	r := &s.slots[h.slot]
	if h.seq < r.seq || h.seq == r.seq && (r.via == nil || in.dial <= r.via.dial) {
		return false, nil
	}
	if h.seq == r.seq && (r.running || r.reply != nil) {
		r.via = in
		return false, r.reply
	}
	*r = record{seq: h.seq, via: in, running: true}
	return true, nil
}

// finish records a reply and returns where to send it.
func (s *session) finish(h frameHeader, reply []byte) *inbound {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.slots[h.slot]
	if r.running = false; h.payload == 0 {
		r.reply = reply
	}
	return r.via
}

func (e *Endpoint) serveStream(_ any, stream grpc.ServerStream) error {
	from, _ := grpcpeer.FromContext(stream.Context())
	in := from.Addr.(*inbound)
	in.setStream(stream)
	defer context.AfterFunc(stream.Context(), in.drop)()
	var err error
	for err == nil {
		err = e.accept(in, stream)
	}
	in.socket.Close() // before gRPC can end the stream in good order: see outbound.drop
	in.drop()
	in.setStream(nil)
	return err
}

func (in *inbound) setStream(stream grpc.ServerStream) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.stream = stream
}

// accept reads one request and starts its handler.
func (e *Endpoint) accept(in *inbound, stream grpc.ServerStream) error {
	r := &Request{From: in.peer.node, e: e, lane: in.lane, via: in}
	if err := r.receive(stream); err != nil {
		r.Release()
		return err
	}
	run, reply := in.peer.sessions[in.lane].admit(r.header, in)
	if !run {
		r.Release()
		if reply != nil {
			in.send(reply, nil)
		}
		return nil
	}
	e.handling.add(1)
	select {
	case e.work <- r:
	default:
		go e.worker(r)
	}
	return nil
}

// receive waits for credit between a request's header and its body. Meanwhile the stream is not read,
// and flow control stops the sender.
func (r *Request) receive(stream grpc.ServerStream) error {
	p := r.via.peer
	if err := stream.RecvMsg(&r.body); err != nil {
		return err
	}
	h, err := r.body.readHeader()
	if err != nil || h.kind != kindRequest || r.lane == Control && h.payload > 0 {
		return p.misbehaved()
	}
	p.called.Store(true)
	if r.lane != Control && (h.payload > 0 || h.split()) {
		if err := r.e.receive[r.lane].take(r.via.ctx, h.body()); err != nil {
			return err
		}
		r.credit = h.body()
	}
	if h.split() {
		r.body.free()
		p.holding.Add(1)
		err := stream.RecvMsg(&r.body)
		p.holding.Add(-1)
		if err != nil {
			return err
		}
		if r.body.size != h.body() {
			return p.misbehaved()
		}
	}
	r.e.countReceived(headerSize + h.body())
	r.header, r.Head = h, r.body.readHead(h.head)
	r.Payload = r.body.pieces
	return p.ctx.Err() // a dead peer's requests stay unanswered, even those already on their way
}

// A worker stays for further requests, which then do not pay for growing a new stack.
func (e *Endpoint) worker(r *Request) {
	for {
		e.answer(r)
		if e.idle.Add(1) > maxIdleWorkers {
			e.idle.Add(-1)
			return
		}
		select {
		case r = <-e.work:
			e.idle.Add(-1)
		case <-e.ctx.Done():
			return
		}
	}
}

func (e *Endpoint) answer(r *Request) {
	defer e.handling.add(-1)
	handler := unknownMethod
	if to := e.routes[r.header.method].Load(); to != nil && to.lane == r.lane {
		handler = to.handler
	}
	head, err := r.run(handler)
	h := frameHeader{kind: frameReply, slot: r.header.slot, seq: r.header.seq, head: len(head), payload: len(r.reply)}
	var reply []byte
	if err != nil {
		reply = encodeError(h, err)
	} else {
		reply = h.encode(head)
	}
	in := r.via.peer.sessions[r.lane].finish(h, reply)
	switch {
	case h.payload == 0:
		r.dropReply()
		in.send(reply, nil)
	case r.loan == nil:
		in.send(reply, mem.SliceBuffer(r.reply))
	default:
		in.send(reply, r.loan.lend(in, h.payload))
	}
}

func unknownMethod(r *Request) ([]byte, error) {
	return nil, fmt.Errorf("node %d does not serve method %d: %w", r.e.cfg.Node, r.header.method, syscall.ENOSYS)
}

// send reports no failure: the caller sees the connection drop, and asks again.
func (in *inbound) send(start []byte, payload mem.Buffer) {
	frame := append(make(mem.BufferSlice, 0, 2), mem.SliceBuffer(start))
	if payload != nil {
		frame = append(frame, payload)
	}
	in.peer.e.countSent(frame.Len())
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.stream == nil {
		frame.Free()
		return
	}
	in.sending = frame
	if in.stream.SendMsg(&in.sending) != nil {
		in.drop()
	}
	in.sending = nil
}

// sayGoodbye follows the replies on each connection, so the peer has them all when it hangs up.
func (p *peer) sayGoodbye() {
	for i := range p.sessions {
		s := &p.sessions[i]
		s.mu.Lock()
		if in := s.current; in != nil {
			p.e.tasks.run(func() { in.send(frameHeader{kind: frameGoodbye}.encode(nil), nil) })
		}
		s.mu.Unlock()
	}
}
