package wire

import (
	"errors"
	"strings"

	"google.golang.org/grpc"
	grpcpeer "google.golang.org/grpc/peer"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
)

// streamWorkers keep their stacks from one call to the next, which saves a quarter of a small call's cost. More
// calls than that get goroutines of their own.
const streamWorkers = 6

// errStale answers a request on a connection that its caller has given up, so nobody sees it.
var errStale = errors.New("the connection has been replaced")

// A servedCall is kept from a call's first arrival until its caller says that it has the reply.
type servedCall struct {
	done  chan struct{}
	reply callReply
}

func (e *Endpoint) newServer() *grpc.Server {
	return grpc.NewServer(
		grpc.UnknownServiceHandler(e.serveCall), // since handlers are added while the server runs
		grpc.NumStreamWorkers(streamWorkers),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.ReadBufferSize(readBuffer),
	)
}

// replaceInbound keeps the later of two connections that carry the peer's calls, and reports whether that is c.
func (p *peer) replaceInbound(c *connection) bool {
	p.mu.Lock()
	stale := c
	if p.inbound == nil || p.inbound.number < c.number {
		stale, p.inbound = p.inbound, c
	}
	p.mu.Unlock()
	if stale != nil {
		stale.close()
	}
	return stale != c
}

// findCall returns the call that a request belongs to, and whether it is new. It returns nil for a request on an
// old connection, since that call may have been sent again, answered and forgotten.
func (c *connection) findCall(req *callRequest) (call *servedCall, isNew bool) {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.inbound != c || p.ctx.Err() != nil {
		return nil, false
	}
	for _, id := range req.Forget {
		delete(p.calls, id)
	}
	if call = p.calls[req.ID]; call != nil {
		return call, false
	}
	call = &servedCall{done: make(chan struct{})}
	put(&p.calls, req.ID, call)
	return call, true
}

func (e *Endpoint) serveCall(_ any, stream grpc.ServerStream) error {
	from, _ := grpcpeer.FromContext(stream.Context())
	path, _ := grpc.MethodFromServerStream(stream)
	c, method, req := from.Addr.(inbound).connection, strings.TrimPrefix(path, service), new(callRequest)
	if err := stream.RecvMsg(req); err != nil {
		return err
	}
	e.handling.Add(1)
	defer e.handling.Add(-1)
	call, isNew := c.findCall(req)
	if call == nil {
		return errStale
	}
	c.peer.called.Store(true)
	e.countReceived(frame.Size + len(req.Body))
	if isNew {
		body, err := e.handle(method, c.peer.node, req.Body)
		if call.reply.Failure = newFailure(err); err == nil {
			call.reply.Body = body
		}
		e.countSent(call.reply.size())
		close(call.done)
	}
	select {
	case <-call.done:
		return stream.SendMsg(&call.reply)
	case <-stream.Context().Done():
		return errStale
	}
}
