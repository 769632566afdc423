package wire

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

const (
	service = "/lexfs/"

	// Fixed windows spare each call the pings with which gRPC would measure the network.
	streamWindow, connectionWindow = 64 << 10, 4 << 20
	readBuffer                     = 4 << 10

	// A callee that keeps more bytes of replies than this is told at the next tick that it may forget them.
	maxUnacknowledged = 16 << 10
	maxForget         = 1 << 12
)

// A callRequest and a callReply are the messages of every gRPC call.
type callRequest struct {
	_      struct{} `cbor:",toarray"`
	ID     uint64   // the same each time that the call is sent
	Forget []uint64 // earlier calls whose replies have arrived
	Body   []byte
}

type callReply struct {
	_       struct{} `cbor:",toarray"`
	Body    []byte
	Failure *failure
}

func (r *callReply) size() int {
	if r.Failure != nil {
		return frame.Size + len(r.Failure.Text)
	}
	return frame.Size + len(r.Body)
}

type codec struct{}

func init() { encoding.RegisterCodec(codec{}) }

func (codec) Name() string                    { return "cbor" }
func (codec) Marshal(v any) ([]byte, error)   { return encoder.Marshal(v) }
func (codec) Unmarshal(b []byte, v any) error { return decode(b, v) }

// A client is gRPC on one connection. It never dials another, so a call is sent at most once on each.
type client struct {
	*connection
	grpc    *grpc.ClientConn
	dialled int64        // a tick
	users   atomic.Int32 // pending calls, and watch; the last of them closes the connection
	lost    sync.Once
}

// A watchedConn records how a connection ended.
type watchedConn struct {
	net.Conn
	end context.CancelCauseFunc // with ErrLost, or with nil if gRPC closed it first
}

func (w watchedConn) Read(p []byte) (int, error)  { return w.note(w.Conn.Read(p)) }
func (w watchedConn) Write(p []byte) (int, error) { return w.note(w.Conn.Write(p)) }
func (w watchedConn) Close() error                { w.end(nil); return nil }

func (w watchedConn) note(n int, err error) (int, error) {
	if err != nil {
		w.end(stream.ErrLost)
	}
	return n, err
}

// call sends a request until it is answered or the peer is dead.
func (p *peer) call(method string, body []byte) ([]byte, error) {
	p.awaited.Add(1)
	defer p.awaited.Add(-1)
	req, rep := &callRequest{Body: body}, new(callReply)
	p.mu.Lock()
	p.lastCall++
	n := min(len(p.answered), maxForget)
	req.ID, req.Forget, p.answered = p.lastCall, p.answered[:n:n], p.answered[n:]
	if len(p.answered) == 0 {
		p.kept = 0
	}
	p.mu.Unlock()
	for answered := false; !answered; {
		c, err := p.connect()
		if err != nil {
			return nil, err
		}
		p.e.countSent(frame.Size + len(body))
		answered = c.invoke(method, req, rep)
		c.release()
	}
	p.heard.Store(true)
	p.e.countReceived(rep.size())
	p.mu.Lock()
	p.answered, p.kept = append(p.answered, req.ID), p.kept+rep.size()
	p.mu.Unlock()
	return rep.Body, rep.Failure.err()
}

func (p *peer) unacknowledged() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.kept
}

// invoke reports whether the call was answered. If not, no more are sent on this connection.
func (c *client) invoke(method string, req *callRequest, rep *callReply) bool {
	p := c.peer
	// It needs no context, since the peer's death closes the connection.
	err := c.grpc.Invoke(context.Background(), service+method, req, rep)
	if err == nil {
		return true
	}
	c.lost.Do(func() {
		p.e.cfg.Log.Debug().Err(err).Int("peer", p.node).Msg("connection closed")
		now := p.e.ticks.Load()
		c.noteLoss(max(c.dialled, now-p.silent.Load()-pingTicks), now)
		p.client.CompareAndSwap(c, nil)
	})
	if code := status.Code(err); code == codes.ResourceExhausted || code == codes.Unimplemented {
		p.declareDead(err, true) // sending the same again would not help
	}
	return false
}

// acquire fails once the last user has gone.
func (c *client) acquire() bool {
	for n := c.users.Load(); n > 0; n = c.users.Load() {
		if c.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

func (c *client) release() {
	if c.users.Add(-1) == 0 {
		c.close()
		c.grpc.Close()
	}
}

// connect returns a client, which must be released.
func (p *peer) connect() (*client, error) {
	p.dialling.Lock()
	defer p.dialling.Unlock()
	if c := p.client.Load(); c != nil && p.ctx.Err() == nil && c.acquire() {
		return c, nil
	}
	conn, err := p.dial(slotID{})
	if err != nil {
		return nil, err
	}
	if p.connected {
		p.e.reconnects.Add(1)
	}
	p.connected = true
	c, used := &client{connection: conn, dialled: p.e.ticks.Load()}, new(atomic.Bool)
	ended, end := context.WithCancelCause(p.ctx)
	c.grpc, err = grpc.NewClient("passthrough:///peer",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				return nil, errors.New("the connection was lost")
			}
			return watchedConn{conn.secured, end}, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // the handshake has been made
		grpc.WithDefaultCallOptions(grpc.CallContentSubtype(codec{}.Name())),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithReadBufferSize(readBuffer),
	)
	if err != nil {
		end(nil)
		conn.close()
		return nil, err
	}
	c.users.Store(2)
	p.client.Store(c)
	p.e.tasks.Go(func() { c.watch(ended); end(nil) })
	return c, nil
}

// watch waits until gRPC has stopped using the connection. If that was not because it was lost, the callee has
// said goodbye, by a graceful stop.
func (c *client) watch(ended context.Context) {
	for state := c.grpc.GetState(); c.grpc.WaitForStateChange(ended, state) && state != connectivity.Ready; {
		state = c.grpc.GetState()
	}
	if !errors.Is(context.Cause(ended), stream.ErrLost) {
		c.peer.left.Store(true)
	}
	c.peer.client.CompareAndSwap(c, nil)
	c.release()
}
