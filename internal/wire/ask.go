package wire

import (
	"fmt"
	"syscall"

	"github.com/fxamacker/cbor/v2"
)

// The options are constants, so making the modes cannot fail. File names need not be UTF-8.
var (
	encoder, _ = cbor.EncOptions{Time: cbor.TimeRFC3339Nano}.EncMode()
	decoder, _ = cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid, MaxArrayElements: MaxHead, MaxMapPairs: MaxHead}.DecMode()
)

// Ask calls a method that was registered with Serve.
func Ask[Req, Rep any](e *Endpoint, to int, m Method, req Req) (rep Rep, err error) {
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
func Serve[Req, Rep any](e *Endpoint, m Method, f func(from int, req Req) (Rep, error)) {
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
