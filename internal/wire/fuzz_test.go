package wire

import (
	"bytes"
	"errors"
	"net"
	"slices"
	"syscall"
	"testing"

	"google.golang.org/grpc/mem"
)

func FuzzFrame(f *testing.F) {
	f.Add(frameHeader{kind: kindRequest, slot: 1, seq: 2, head: 2, payload: 3}.encode([]byte("hhppp")), uint8(5))
	f.Add(frameHeader{kind: kindRequest, payload: MaxPayload}.encode(nil), uint8(0))
	f.Add(encodeError(frameHeader{seq: 9}, syscall.ENOSPC), uint8(200))
	f.Fuzz(func(t *testing.T, b []byte, piece uint8) {
		var pieces mem.BufferSlice
		for p := range slices.Chunk(b, int(piece)+1) {
			pieces = append(pieces, mem.SliceBuffer(p), mem.SliceBuffer(nil))
		}
		var m message
		m.hold(pieces)
		h, err := m.readHeader()
		if err != nil {
			return
		}
		again := h.encode(nil)
		if !h.split() {
			again = h.encode(m.readHead(h.head))
			again = append(again, slices.Concat(m.pieces...)...)
		}
		if !bytes.Equal(again, b) || checkSize(h.head, h.payload) != nil {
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
