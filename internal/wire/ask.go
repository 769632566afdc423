package wire

import (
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

// None is the request or the reply of a method that has none.
type None struct{}

// A Method is a named call between daemons, with the types of its request and its reply.
type Method[Req, Rep any] struct{ id ID }

// methods is the table of every package's methods. It is filled while the program starts.
var methods = map[string]ID{}

var (
	methodNames [256]string
	names       sync.Map
)

func register(name string, method any) {
	if _, taken := names.LoadOrStore(name, method); taken {
		panic("two methods are named " + name)
	}
}

func lookUp(name string) any {
	method, _ := names.Load(name)
	return method
}

// NewMethod adds a method to the table. Keep the result in a package-level variable.
func NewMethod[Req, Rep any](name string) Method[Req, Rep] {
	if _, taken := methods[name]; taken {
		panic("two methods are named " + name)
	}
	methods[name] = 128 + ID(len(methods))
	methodNames[methods[name]] = name
	return Method[Req, Rep]{methods[name]}
}

// Call runs the method once on a node, and waits for its reply or for that node's death.
func (m Method[Req, Rep]) Call(e *Endpoint, to int, req Req) (Rep, error) {
	e.routes[m.id].CompareAndSwap(nil, &route{Control, unknownMethod})
	return Ask[Req, Rep](e, to, m.id, req)
}

// Serve makes f this node's handler of the method.
func (m Method[Req, Rep]) Serve(e *Endpoint, f func(from int, req Req) (Rep, error)) {
	Serve(e, m.id, f)
}

// Ask calls a method that was registered with Serve.
func Ask[Req, Rep any](e *Endpoint, to int, m ID, req Req) (rep Rep, err error) {
	head, err := encoder.Marshal(req)
	if err != nil {
		return rep, err
	}
	if head, _, err = e.Call(Call{To: to, Method: m, Head: head}); err != nil {
		return rep, err
	}
	err = decode(head, &rep)
	return rep, err
}

// Serve registers f on the Control lane. Its request and reply travel as CBOR.
func Serve[Req, Rep any](e *Endpoint, m ID, f func(from int, req Req) (Rep, error)) {
	e.Handle(m, Control, func(r *Request) ([]byte, error) {
		var req Req
		if err := decode(r.Head, &req); err != nil {
			return nil, err
		}
		rep, err := f(r.From, req)
		if err != nil {
			return nil, err
		}
		return encoder.Marshal(rep)
	})
}

func decode(b []byte, v any) error {
	if err := decoder.Unmarshal(b, v); err != nil {
		return fmt.Errorf("%w: %w: %w", errMalformed, err, syscall.EINVAL)
	}
	return nil
}
