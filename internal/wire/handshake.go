package wire

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/lexfs/lexfs/internal/wire/internal/secure"
)

// The handshake, before TLS and gRPC:
//
//	callee: magic, nonce
//	caller: length, hello,   HMAC(secret, "caller", nonce, hello)
//	callee: length, verdict, HMAC(secret, "callee", the caller's HMAC, verdict)
//
// The callee parses nothing, and signs nothing, for a caller that has not proved the secret. Such a caller
// gets an empty verdict. This exchange is the same in every version, so that a mismatch can be named.
const (
	magic     = "lexfs wire\n"
	protocol  = 2
	nonceSize = 32
	maxSigned = 2 << 10
)

type hello struct {
	Protocol     int
	Nonce        string
	Job, Version string
	Encrypt      bool
	Nodes        int
	From, To     int
	Slot         slotID // with no name if the connection carries calls
	Number       uint64
	Incarnation  string
}

type verdict struct {
	Refusal     string
	Fenced      bool
	Incarnation string
}

// A refusal is a handshake that failed for a reason that trying again would not change.
type refusal struct {
	reason string
	fenced bool
}

func (r *refusal) Error() string { return "refused: " + r.reason }
func (r *refusal) Unwrap() error { return ErrRefused }

// ErrRefused is wrapped, beside ErrDead, by the errors of calls to a peer that has refused this node.
var ErrRefused = errors.New("refused")

var errStranger = &refusal{reason: "the secret differs, so the daemon belongs to another job"}

func (e *Endpoint) sign(role string, challenge, text []byte) []byte {
	h := hmac.New(sha256.New, e.cfg.Secret)
	h.Write(slices.Concat([]byte(role), challenge, text))
	return h.Sum(nil)
}

func (e *Endpoint) writeSigned(w io.Writer, role string, challenge []byte, v any) (proof []byte, err error) {
	text, err := encoder.Marshal(v)
	if err != nil {
		return nil, err
	}
	if len(text) > maxSigned {
		return nil, &refusal{reason: "the job's name is too long"}
	}
	proof = e.sign(role, challenge, text)
	_, err = w.Write(slices.Concat(binary.LittleEndian.AppendUint16(nil, uint16(len(text))), text, proof))
	return proof, err
}

func (e *Endpoint) readSigned(r io.Reader, role string, challenge []byte, v any) (proof []byte, err error) {
	var n uint16
	if err := binary.Read(r, binary.LittleEndian, &n); err != nil {
		return nil, err
	}
	if n == 0 || n > maxSigned {
		return nil, errStranger
	}
	b := make([]byte, n+sha256.Size)
	if _, err := io.ReadFull(r, b); err != nil {
		return nil, err
	}
	if !hmac.Equal(b[n:], e.sign(role, challenge, b[:n])) {
		return nil, errStranger
	}
	return b[n:], decode(b[:n], v)
}

// introduce is the caller's side.
func (e *Endpoint) introduce(c net.Conn, p *peer, id slotID, number uint64) (net.Conn, error) {
	greeting := make([]byte, len(magic)+nonceSize)
	if _, err := io.ReadFull(c, greeting); err != nil {
		return nil, err
	}
	if string(greeting[:len(magic)]) != magic {
		return nil, fmt.Errorf("%s is not a lexfs daemon", c.RemoteAddr())
	}
	proof, err := e.writeSigned(c, "caller", greeting[len(magic):], hello{protocol, rand.Text(),
		e.cfg.Job, e.cfg.Version, e.cfg.Encrypt, e.cfg.Nodes, e.cfg.Node, p.node, id, number, e.incarnation})
	if err != nil {
		return nil, err
	}
	var v verdict
	if _, err := e.readSigned(c, "callee", proof, &v); err != nil {
		return nil, err
	}
	if v.Refusal != "" {
		return nil, &refusal{v.Refusal, v.Fenced}
	}
	if !p.is(v.Incarnation) {
		return nil, &refusal{reason: "it was restarted"}
	}
	return e.encrypt(c, proof, true)
}

// challenge is the callee's side.
func (e *Endpoint) challenge(c net.Conn) (net.Conn, hello, error) {
	var h hello
	nonce := make([]byte, nonceSize)
	rand.Read(nonce)
	if _, err := c.Write(append([]byte(magic), nonce...)); err != nil {
		return nil, h, err
	}
	proof, err := e.readSigned(c, "caller", nonce, &h)
	if err != nil {
		if errors.Is(err, errStranger) {
			_, _ = c.Write([]byte{0, 0}) // a courtesy
		}
		return nil, h, err
	}
	v := verdict{Refusal: e.objection(h), Incarnation: e.incarnation}
	if v.Refusal == "" && e.Dead(h.From) {
		v.Refusal, v.Fenced = fmt.Sprintf("%s has been declared dead", e.peer(h.From)), true
	}
	if _, err := e.writeSigned(c, "callee", proof, v); err != nil {
		return nil, h, err
	}
	if v.Refusal != "" {
		return nil, h, &refusal{v.Refusal, v.Fenced}
	}
	c, err = e.encrypt(c, proof, false)
	return c, h, err
}

func (e *Endpoint) objection(h hello) string {
	cfg := &e.cfg
	switch {
	case h.Protocol != protocol || h.Version != cfg.Version:
		return fmt.Sprintf("node %d runs lexfs version %q and node %d version %q", h.From, h.Version, cfg.Node, cfg.Version)
	case h.Job != cfg.Job:
		return fmt.Sprintf("node %d belongs to job %q and node %d to job %q", h.From, h.Job, cfg.Node, cfg.Job)
	case h.Encrypt != cfg.Encrypt:
		return fmt.Sprintf("only one of nodes %d and %d has --encrypt", h.From, cfg.Node)
	case h.Nodes != cfg.Nodes:
		return fmt.Sprintf("node %d has --nodes %d and node %d has --nodes %d", h.From, h.Nodes, cfg.Node, cfg.Nodes)
	case h.To != cfg.Node:
		return fmt.Sprintf("node %d is at the address given for node %d", cfg.Node, h.To)
	case e.checkNode(h.From) != nil || h.Slot.Slot < 0 || h.Slot.Slot >= maxConnections:
		return errMalformed.Error()
	case h.From == cfg.Node || !e.peer(h.From).is(h.Incarnation):
		return fmt.Sprintf("another daemon has already joined as %s", e.peer(h.From))
	}
	return ""
}

// is reports whether this is the incarnation that was met first.
func (p *peer) is(incarnation string) bool {
	p.incarnation.CompareAndSwap(nil, &incarnation)
	return *p.incarnation.Load() == incarnation
}

// encrypt starts TLS if the job asks for it. Its key comes from the secret and this connection's handshake, so a
// relay cannot join one connection's handshake to another's TLS.
func (e *Endpoint) encrypt(c net.Conn, handshake []byte, caller bool) (net.Conn, error) {
	if !e.cfg.Encrypt {
		return c, nil
	}
	return secure.Start(c, e.sign("tlskey", handshake, nil), caller)
}
