// Package wire carries calls and bulk transfers between the daemons of a job.
//
// A call (Method) is a unary gRPC call in CBOR, and all of those to one peer share a connection. A transfer (Bulk)
// has a plain TCP connection to itself, from a small pool. Connections are dialled when first needed, and both
// ends prove the job's secret before anything else is read. Neither a call nor a transfer has a deadline: it ends
// with its handler's answer or with the peer's death, which heartbeats detect.
//
// A lost connection does not make a handler run twice. A call is sent again under the same id, and the callee
// keeps each reply until a later call says that it arrived. After a transfer, the caller has the callee close the
// old connection and say what became of it (a fence), and sends again only if the handler never began.
//
// Lock order: peer.dialling, then peer.mu. Every other lock is taken last, and none is held around a handler.
package wire

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/grpc"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

const (
	// Supervisor is the pseudo node as which `lexfs run` joins.
	Supervisor = -1
	// MaxPayload limits a transfer's payload. MaxHead limits its head, and a call's request and reply.
	MaxPayload = frame.MaxPayload
	MaxHead    = frame.MaxHead

	defaultPeerTimeout = 10 * time.Second
	closeGrace         = 500 * time.Millisecond
)

// Config describes one node. Job, Nodes, Secret, Version and Encrypt must be the same on all.
type Config struct {
	Job         string
	Node, Nodes int
	Secret      []byte
	Version     string
	Encrypt     bool
	// Listen is a host:port for each link, with commas between; or "@name" for an abstract Unix socket; or "".
	Listen      string
	PeerTimeout time.Duration
	// Receive bounds the scratch buffers of all transfers together.
	Receive int64
	Log     zerolog.Logger

	// Network, for tests, replaces the machine's own.
	Network Network
	// Trace, for tests, is told of each call or transfer to another node before it starts, and may block.
	Trace func(to int, method string)
}

// Stats counts what has crossed the network, heartbeats included.
type Stats struct {
	MessagesSent, MessagesReceived int64
	BytesSent, BytesReceived       int64
	Connections                    int64 // open now, in both directions
	Reconnects                     int64
	Refused                        int64 // connections that failed the handshake
}

// An Endpoint is one node's end of the wire.
type Endpoint struct {
	cfg         Config
	incarnation string // tells a restarted daemon from the one it replaces
	peers       []atomic.Pointer[peer]
	addrs       []atomic.Pointer[string]
	joined      atomic.Bool
	finding     sync.Map // the questions of find that are on their way
	handlers    sync.Map // by the method's name
	kept        sync.Map // the combined calls whose callers have yet to ask for the reply, by number
	lastKept    atomic.Uint64
	scratch     *stream.Stock
	listener    *listener
	subnets     []netip.Prefix
	server      *grpc.Server

	ctx          context.Context
	cancel       context.CancelCauseFunc
	closing      context.Context // ends when it is time for bulk connections to say goodbye
	startClosing context.CancelFunc
	closeOnce    sync.Once
	handling     parallel.Group // requests not yet answered
	inbound      parallel.Group // connections
	tasks        parallel.Group // the goroutines that Close waits for

	leaving atomic.Bool
	ticks   atomic.Int64

	messagesSent, messagesReceived, bytesSent, bytesReceived atomic.Int64
	connections, reconnects, refused                         atomic.Int64

	mu     sync.Mutex
	onDead []func(node int)
	deaths []int
}

// Listen opens the node's ports. Register every handler before telling peers the address.
func Listen(cfg Config) (*Endpoint, error) {
	e := &Endpoint{cfg: cfg, incarnation: rand.Text(), scratch: stream.NewStock(max(cfg.Receive, MaxPayload/2))}
	if err := e.checkNode(cfg.Node); err != nil {
		return nil, err
	}
	if len(cfg.Secret) == 0 && (cfg.Listen != "" || cfg.Nodes > 1) {
		return nil, errors.New("the job has no secret")
	}
	if cfg.PeerTimeout <= 0 {
		e.cfg.PeerTimeout = defaultPeerTimeout
	}
	if cfg.Trace == nil {
		e.cfg.Trace = func(int, string) {}
	}
	e.peers, e.addrs = make([]atomic.Pointer[peer], cfg.Nodes+1), make([]atomic.Pointer[string], cfg.Nodes+1)
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	e.closing, e.startClosing = context.WithCancel(e.ctx)
	methodPing.Serve(e, func(int, None) (None, error) { return None{}, nil })
	methodDeath.Serve(e, e.hearOfDeath)
	methodRow.Serve(e, e.serveRow)
	methodFence.Serve(e, e.serveFence)
	if cfg.Listen != "" {
		var err error
		if e.listener, err = newListener(e); err != nil {
			e.cancel(err)
			return nil, err
		}
		e.subnets, e.server = subnetsOf(e.listener.ports), e.newServer()
		for _, port := range e.listener.ports {
			e.tasks.Go(func() { e.listener.run(port) })
		}
		e.tasks.Go(func() { _ = e.server.Serve(e.listener) }) // ends only when stopped
	}
	e.tasks.Go(e.monitor)
	return e, nil
}

// Addr is where the node listens, in the form of Config.Listen.
func (e *Endpoint) Addr() string {
	if e.listener == nil {
		return ""
	}
	var addrs []string
	for _, port := range e.listener.ports {
		addrs = append(addrs, port.Addr().String())
	}
	return strings.Join(addrs, ",")
}

// FirstAddr is the first address in Addr.
func (e *Endpoint) FirstAddr() string { return splitAddrs(e.Addr())[0] }

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	return Stats{
		MessagesSent: e.messagesSent.Load(), MessagesReceived: e.messagesReceived.Load(),
		BytesSent: e.bytesSent.Load(), BytesReceived: e.bytesReceived.Load(),
		Connections: e.connections.Load(), Reconnects: e.reconnects.Load(), Refused: e.refused.Load(),
	}
}

func (e *Endpoint) countSent(bytes int) {
	e.messagesSent.Add(1)
	e.bytesSent.Add(int64(bytes))
}

func (e *Endpoint) countReceived(bytes int) {
	e.messagesReceived.Add(1)
	e.bytesReceived.Add(int64(bytes))
}

// Close gives running handlers a moment to answer, tells the callers that this node has gone, and ends
// this node's own calls with EIO. It does not wait for a handler that stays blocked.
func (e *Endpoint) Close() error {
	e.closeOnce.Do(func() {
		e.Leaving()
		if e.server != nil {
			e.handling.WaitAtMost(closeGrace)
			e.listener.Close()
			e.startClosing()
			go e.server.GracefulStop()       // which waits for blocked handlers too
			e.inbound.WaitAtMost(closeGrace) // a caller hangs up when it has its replies
		}
		e.cancel(fmt.Errorf("this daemon has left the job: %w", syscall.EIO))
		if e.server != nil {
			e.server.Stop()
		}
		<-e.tasks.Zero()
	})
	return nil
}
