package wire

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
)

const maxErrorText = 16 << 10

var (
	// ErrDead ends every call to a peer that has been declared dead. It wraps EIO.
	ErrDead = fmt.Errorf("daemon is dead: %w", syscall.EIO)

	errMalformed = frame.ErrMalformed
)

// A failure is a handler's error on its way to the caller. It keeps the text, the errno and whether it is ErrDead.
type failure struct {
	Text  string
	Errno int
	Dead  bool
}

func newFailure(err error) *failure {
	if err == nil {
		return nil
	}
	text := err.Error()
	errno, _ := errors.AsType[syscall.Errno](err)
	return &failure{text[:min(len(text), maxErrorText)], int(errno), errors.Is(err, ErrDead)}
}

func (f *failure) err() error {
	if f == nil {
		return nil
	}
	return f
}

func (f *failure) Error() string { return f.Text }

func (f *failure) Is(target error) bool { return f.Dead && target == ErrDead }

func (f *failure) Unwrap() error {
	if f.Errno == 0 {
		return nil
	}
	return syscall.Errno(f.Errno)
}

func (e *Endpoint) checkNode(node int) error {
	if node < Supervisor || node >= e.cfg.Nodes {
		return fmt.Errorf("node %d is not one of %d nodes: %w", node, e.cfg.Nodes, syscall.EINVAL)
	}
	return nil
}

func checkSize(size, limit int) error {
	if size > limit {
		return fmt.Errorf("a message of %d bytes is over the limit of %d: %w", size, limit, syscall.EMSGSIZE)
	}
	return nil
}
