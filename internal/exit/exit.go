// Package exit gives an error the exit status that job scripts rely on.
package exit

import (
	"errors"
	"fmt"
	"strings"
)

// The exit statuses of every command.
const (
	OK     = 0
	Data   = 1 // data was lost, is incomplete or differs
	Usage  = 2 // wrong usage or rules
	Unable = 3 // this machine or job cannot do it
)

type coded struct {
	error
	code      int
	multiline bool
}

func (c coded) Unwrap() error { return c.error }

// Multiline reports whether the message was laid out in lines. Its maker has then quoted the names in it.
func (c coded) Multiline() bool { return c.multiline }

// Errorf formats an error that ends the program with the given status.
func Errorf(code int, format string, args ...any) error {
	return coded{fmt.Errorf(format, args...), code, strings.Contains(format, "\n")}
}

// Relayed is an error that another process has already put into printable lines.
func Relayed(code int, message string) error { return coded{errors.New(message), code, true} }

// Code returns the outermost status in err. An error without one counts as lost data, so that no
// failure can look harmless.
func Code(err error) int {
	if err == nil {
		return OK
	}
	if c, ok := errors.AsType[coded](err); ok {
		return c.code
	}
	return Data
}
