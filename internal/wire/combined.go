package wire

import (
	"cmp"
	"sync"
	"syscall"
	"time"
)

const (
	// linger is how long a message waits for each further call, while it has fewer than came together last time.
	linger = 2 * time.Millisecond

	// The calls or the replies of one message take up to combinedRoom, each with partOverhead for its encoding.
	combinedRoom, partOverhead = MaxHead / 2, 64
	maxParts                   = 1024
)

var (
	methodCombined = NewMethod[[]callPart, []replyPart]("combined")
	methodLater    = NewMethod[uint64, replyPart]("combined.later")
)

// A Combined is a Method for calls that all of a node's ranks make at about the same time. A node has one such
// message on its way to each peer, and the calls that come meanwhile share the next.
type Combined[Req, Rep any] struct{ name string }

// NewCombined names a method. Keep the result in a package-level variable.
func NewCombined[Req, Rep any](name string) Combined[Req, Rep] {
	return Combined[Req, Rep]{register(name)}
}

type callPart struct {
	_      struct{} `cbor:",toarray"`
	Method string
	Body   []byte
}

type replyPart struct {
	_     struct{} `cbor:",toarray"`
	Reply callReply
	Later uint64 // if it is not 0, the caller must ask for its reply by this number
}

// Call is that of a Method.
func (m Combined[Req, Rep]) Call(e *Endpoint, to int, req Req) (rep Rep, err error) {
	body, err := encode(req)
	if err = cmp.Or(e.checkNode(to), err); err != nil {
		return rep, err
	}
	if call := (callPart{Method: m.name, Body: body}); to == e.cfg.Node {
		body, err = e.handlePart(to, call, func() {})
	} else {
		body, err = e.peer(to).callCombined(call)
	}
	if err == nil {
		err = decode(body, &rep)
	}
	return rep, err
}

// Serve makes f this node's handler. Before f waits for anything that another call may have to bring about, it
// must call waiting, which lets the other replies go back without its own.
func (m Combined[Req, Rep]) Serve(e *Endpoint, f func(from int, req Req, waiting func()) (Rep, error)) {
	methodCombined.Serve(e, e.serveCombined)
	methodLater.Serve(e, e.serveLater)
	e.handlers.Store(m.name, func(from int, body []byte, waiting func()) ([]byte, error) {
		return answer(body, func(req Req) (Rep, error) { return f(from, req, waiting) })
	})
}

func (e *Endpoint) handlePart(from int, call callPart, waiting func()) ([]byte, error) {
	handler, err := handlerOf[func(int, []byte, func()) ([]byte, error)](e, call.Method)
	if err != nil {
		return nil, err
	}
	return handler(from, call.Body, waiting)
}

// A callQueue holds the combined calls to one peer that have not been sent.
type callQueue struct {
	mu       sync.Mutex
	calls    []*queuedCall
	expected int           // how many callers there were when the last message was answered
	arrived  chan struct{} // tells the sender of a new call; nil while there is no sender
}

type queuedCall struct {
	callPart
	done  chan struct{}
	reply replyPart
	err   error
}

func (p *peer) callCombined(part callPart) ([]byte, error) {
	q, c := &p.queue, &queuedCall{callPart: part, done: make(chan struct{})}
	q.mu.Lock()
	if q.calls = append(q.calls, c); q.arrived == nil {
		q.arrived = make(chan struct{}, 1)
		go p.sendQueued(q.arrived) // it ends with the last caller's wait
	} else if len(q.arrived) == 0 {
		q.arrived <- struct{}{}
	}
	q.mu.Unlock()
	if <-c.done; c.err == nil && c.reply.Later != 0 {
		c.reply, c.err = methodLater.Call(p.e, p.node, c.reply.Later)
	}
	return c.reply.Reply.Body, cmp.Or(c.err, c.reply.Reply.Failure.err())
}

func (p *peer) sendQueued(arrived <-chan struct{}) {
	for q, more := &p.queue, true; more; {
		calls, parts := q.take(arrived)
		replies, err := methodCombined.Call(p.e, p.node, parts)
		if err == nil && len(replies) != len(calls) {
			err = errMalformed
		}
		q.mu.Lock()
		if q.expected, more = len(calls)+len(q.calls), len(q.calls) > 0; !more {
			q.arrived = nil
		}
		q.mu.Unlock()
		for i, c := range calls {
			if c.err = err; err == nil {
				c.reply = replies[i]
			}
			close(c.done)
		}
	}
}

// take returns the calls of the next message. A caller that has been on its own is not kept waiting.
func (q *callQueue) take(arrived <-chan struct{}) (calls []*queuedCall, parts []callPart) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for coming := true; coming && len(q.calls) < q.expected; {
		q.mu.Unlock()
		select {
		case <-arrived:
		case <-time.After(linger):
			coming = false
		}
		q.mu.Lock()
	}
	room := combinedRoom
	for _, c := range q.calls[:min(len(q.calls), maxParts)] {
		if room -= len(c.Method) + len(c.Body) + partOverhead; room < 0 && len(parts) > 0 {
			break
		}
		parts = append(parts, c.callPart)
	}
	calls, q.calls = q.calls[:len(parts)], append([]*queuedCall(nil), q.calls[len(parts):]...)
	return calls, parts
}

// serveCombined runs a message's calls at once. It keeps the replies that are not ready or do not fit.
func (e *Endpoint) serveCombined(from int, parts []callPart) ([]replyPart, error) {
	if len(parts) > maxParts {
		return nil, errMalformed
	}
	var unanswered sync.WaitGroup
	calls := make([]*servedCall, len(parts))
	for i, part := range parts {
		call, answered := &servedCall{done: make(chan struct{})}, sync.OnceFunc(unanswered.Done)
		calls[i] = call
		unanswered.Add(1)
		go func() { // its caller waits for it, in this call or the next
			defer answered()
			defer close(call.done)
			body, err := e.handlePart(from, part, answered)
			call.reply = callReply{Body: body, Failure: newFailure(err)}
		}()
	}
	unanswered.Wait()
	replies, room := make([]replyPart, len(calls)), combinedRoom
	for i, call := range calls {
		select {
		case <-call.done:
			if size := call.reply.size() + partOverhead; size <= room {
				replies[i].Reply, room = call.reply, room-size
				continue
			}
		default:
		}
		replies[i].Later = e.lastKept.Add(1)
		e.kept.Store(replies[i].Later, call)
	}
	return replies, nil
}

func (e *Endpoint) serveLater(_ int, id uint64) (replyPart, error) {
	found, ok := e.kept.LoadAndDelete(id)
	if !ok {
		return replyPart{}, syscall.EINVAL
	}
	call := found.(*servedCall)
	<-call.done
	return replyPart{Reply: call.reply}, nil
}
