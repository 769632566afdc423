package wire

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc/mem"
)

// A Handler answers a request. Handlers run concurrently and may block for any time.
type Handler func(*Request) (head []byte, err error)

// A Request is a call as its handler sees it.
type Request struct {
	From    int
	Head    []byte
	Payload [][]byte // cut at arbitrary points; valid until Release or the handler's return

	e      *Endpoint
	lane   Lane
	via    *inbound // nil if the node called itself
	header frameHeader
	body   message
	credit int
	reply  []byte
	loan   *loan
}

// Release gives back the payload's memory and credit before the handler returns.
func (r *Request) Release() {
	r.Payload = nil
	r.body.free()
	if r.credit > 0 {
		r.e.receive[r.lane].give(r.credit)
		r.credit = 0
	}
}

// Reply waits for reply memory and returns n bytes, not cleared, that are sent as the reply's payload.
// Calling it again with a smaller n shortens them.
//
// Such a payload is not kept once sent. If the connection loses it the handler runs again, before the
// call returns, so a handler that uses Reply must only read.
func (r *Request) Reply(n int) []byte {
	if n <= len(r.reply) {
		r.reply = r.reply[:n]
		return r.reply
	}
	r.dropReply()
	from := r.e.replies[r.lane]
	if from == nil || n > MaxPayload || mem.IsBelowBufferPoolingThreshold(n) || from.take(r.e.ctx, n) != nil {
		r.reply = make([]byte, n)
		return r.reply
	}
	r.loan = &loan{buffer: buffers.Get(n), from: from, n: n}
	r.reply = *r.loan.buffer
	return r.reply
}

func (r *Request) dropReply() {
	if r.loan != nil {
		r.loan.Put(r.loan.buffer)
	}
	r.reply, r.loan = nil, nil
}

func (r *Request) run(h Handler) ([]byte, error) {
	head, err := h(r)
	r.Release()
	if err == nil {
		err = checkSize(len(head), len(r.reply))
	}
	if err != nil {
		r.dropReply()
	}
	return head, err
}

// A loan is a reply's buffer and credit. It poses as a pool to learn when gRPC has written the buffer.
type loan struct {
	mem.NopBufferPool
	buffer *[]byte
	from   *credit
	n      int
	to     *peer // watched while it holds the credit
	stop   func() bool
	repaid atomic.Bool
}

// lend passes the first n bytes to gRPC, which may never give them back if the connection drops.
func (l *loan) lend(in *inbound, n int) mem.Buffer {
	l.to = in.peer
	l.to.holding.Add(1)
	l.stop = context.AfterFunc(in.ctx, l.repay)
	*l.buffer = (*l.buffer)[:n]
	return mem.NewBuffer(l.buffer, l)
}

func (l *loan) Put(b *[]byte) {
	if l.stop != nil {
		l.stop()
	}
	buffers.Put(b)
	l.repay()
}

func (l *loan) repay() {
	if l.repaid.Swap(true) {
		return
	}
	l.from.give(l.n)
	if l.to != nil {
		l.to.holding.Add(-1)
	}
}
