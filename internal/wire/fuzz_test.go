package wire

import (
	"bytes"
	"errors"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/internal/stream"
)

func FuzzHeader(f *testing.F) {
	for _, h := range []frame.Header{{Kind: frame.Send, Head: 2, Numbers: Reply{3}}, {Kind: frame.Fetch, Head: 0, Numbers: Reply{MaxPayload}}, {Kind: frame.Reply, Head: MaxHead, Numbers: Reply{-1, 1}}} {
		b := make([]byte, frame.Size+5)
		h.Encode(b)
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var head []byte
		h, err := frame.Read(stream.New(script{text: bytes.NewReader(b)}, stream.NewStock(0)), &head)
		if err != nil {
			return
		}
		again := make([]byte, frame.Size)
		h.Encode(again)
		if size := h.Numbers[0]; !bytes.HasPrefix(b, append(again, head...)) || len(head) != h.Head || h.Head > MaxHead ||
			(h.Kind == frame.Send || h.Kind == frame.Fetch) && (size < 0 || size > MaxPayload) {
			t.Fatalf("accepted as %+v", h)
		}
	})
}

// A script is a connection whose other end says a fixed text.
type script struct {
	net.Conn
	text *bytes.Reader
}

func (s script) Read(p []byte) (int, error) { return s.text.Read(p) }
func (script) Write(p []byte) (int, error)  { return len(p), nil }
func (script) RemoteAddr() net.Addr         { return new(net.TCPAddr) }

func FuzzHandshake(f *testing.F) {
	cfg := config(0, 2)
	cfg.Listen = ""
	e := listen(f, cfg)
	text, _ := encoder.Marshal(hello{Protocol: protocol, Job: "job", Version: "1", Nodes: 2, From: 1})
	var signed bytes.Buffer
	_, _ = e.writeSigned(&signed, "caller", make([]byte, nonceSize), hello{Protocol: protocol})
	f.Add(text)
	f.Add(signed.Bytes())
	f.Add(slices.Concat([]byte(magic), make([]byte, nonceSize), signed.Bytes()))
	f.Fuzz(func(t *testing.T, b []byte) {
		if _, _, err := e.challenge(script{text: bytes.NewReader(b)}); err == nil {
			t.Fatal("a caller got in without the secret")
		}
		if _, err := e.introduce(script{text: bytes.NewReader(b)}, e.peer(1), slotID{}, 1); err == nil {
			t.Fatal("a callee was believed without the secret")
		}
		// What is parsed only after the proof.
		var h hello
		if err := decode(b, &h); err != nil && !errors.Is(err, syscall.EINVAL) {
			t.Fatal(err)
		} else if err == nil && e.objection(h) == "" && (h.From != 1 && h.From != Supervisor || h.Slot.Slot < 0 || h.Slot.Slot >= maxConnections) {
			t.Fatalf("admitted %+v", h)
		}
	})
}
