package wire

import (
	"cmp"
	"fmt"
	"sync"
	"syscall"

	"github.com/fxamacker/cbor/v2"
)

// The options are constants, so making the modes cannot fail. File names need not be UTF-8.
var (
	encoder, _ = cbor.EncOptions{Time: cbor.TimeRFC3339Nano}.EncMode()
	decoder, _ = cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid, MaxArrayElements: MaxHead, MaxMapPairs: MaxHead}.DecMode()
)

// names holds the name of every method, bulk or not.
var names sync.Map

func register(name string) string {
	if _, taken := names.LoadOrStore(name, nil); taken {
		panic("two methods are named " + name)
	}
	return name
}

func handlerOf[F any](e *Endpoint, name string) (F, error) {
	found, _ := e.handlers.Load(name)
	handler, ok := found.(F)
	if !ok {
		return handler, fmt.Errorf("node %d does not serve %s: %w", e.cfg.Node, name, syscall.ENOSYS)
	}
	return handler, nil
}

// None is the request or the reply of a method that has none.
type None struct{}

// A Method is a named call between daemons, with the types of its request and its reply. Each of those is at
// most MaxHead bytes of CBOR. They are encoded even when a node calls itself, so no memory is ever shared.
type Method[Req, Rep any] struct {
	name  string
	fetch *Bulk // nil unless it is a query
}

// NewMethod names a method. Keep the result in a package-level variable.
func NewMethod[Req, Rep any](name string) Method[Req, Rep] {
	return Method[Req, Rep]{name: register(name)}
}

// Call runs the method once on a node, and waits for its reply or for that node's death. The handler's error
// keeps its text and its errno.
func (m Method[Req, Rep]) Call(e *Endpoint, to int, req Req) (rep Rep, err error) {
	body, err := encode(req)
	if err = cmp.Or(e.checkNode(to), err); err != nil {
		return rep, err
	}
	if answered, err := m.fetch.fetchReply(e, to, body, &rep); answered {
		return rep, err
	}
	if to == e.cfg.Node {
		body, err = e.handle(m.name, to, body)
	} else {
		e.cfg.Trace(to, m.name)
		body, err = e.peer(to).call(m.name, body)
	}
	if err == nil {
		err = decode(body, &rep)
	}
	return rep, err
}

// Serve makes f this node's handler of the method. Handlers run concurrently and may block for any time.
func (m Method[Req, Rep]) Serve(e *Endpoint, f func(from int, req Req) (Rep, error)) {
	e.handlers.Store(m.name, func(from int, body []byte) ([]byte, error) {
		return answer(body, func(req Req) (Rep, error) { return f(from, req) })
	})
	if m.fetch != nil {
		m.fetch.serveReplies(e, m.name)
	}
}

func answer[Req, Rep any](body []byte, f func(Req) (Rep, error)) ([]byte, error) {
	var req Req
	if err := decode(body, &req); err != nil {
		return nil, err
	}
	rep, err := f(req)
	if err != nil {
		return nil, err
	}
	return encode(rep)
}

func (e *Endpoint) handle(method string, from int, body []byte) ([]byte, error) {
	handler, err := handlerOf[func(int, []byte) ([]byte, error)](e, method)
	if err != nil {
		return nil, err
	}
	return handler(from, body)
}

func encode(v any) ([]byte, error) {
	b, err := encoder.Marshal(v)
	return b, cmp.Or(err, checkSize(len(b), MaxHead))
}

func decode(b []byte, v any) error {
	if err := decoder.Unmarshal(b, v); err != nil {
		return fmt.Errorf("%w: %w: %w", errMalformed, err, syscall.EINVAL)
	}
	return nil
}
