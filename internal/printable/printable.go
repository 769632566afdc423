// Package printable keeps users' text, such as a file's name, from acting on a terminal or from passing
// for another line of output.
package printable

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Name returns text as it is, or in Go's quotes if it holds anything that cannot be printed.
func Name(text string) string {
	if Line(text) == text {
		return text
	}
	return strconv.Quote(text)
}

// Line returns text with Go's escapes in place of newlines and of all else that cannot be printed.
func Line(text string) string {
	var line strings.Builder
	for text != "" {
		r, n := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			line.WriteString(text[:n])
		} else {
			line.WriteString(strings.Trim(strconv.Quote(text[:n]), `"`))
		}
		text = text[n:]
	}
	return line.String()
}

// Lines is Line for text whose newlines and tabs are its own layout.
func Lines(text string) string {
	var lines strings.Builder
	for {
		i := strings.IndexAny(text, "\n\t")
		if i < 0 {
			return lines.String() + Line(text)
		}
		lines.WriteString(Line(text[:i]) + text[i:i+1])
		text = text[i+1:]
	}
}

// Error returns an error's message. It breaks lines only between errors that were joined, and in one
// that says it has a layout of its own. Any other newline came with a name.
func Error(err error) string {
	text := err.Error()
	if e, ok := err.(interface{ Multiline() bool }); ok && e.Multiline() {
		return Lines(text)
	}
	var causes []error
	switch e := err.(type) { //nolint:errorlint // this walks the tree itself
	case interface{ Unwrap() error }:
		causes = []error{e.Unwrap()}
	case interface{ Unwrap() []error }:
		causes = e.Unwrap()
	}
	var message strings.Builder
	for _, cause := range causes {
		if cause == nil {
			continue
		}
		if before, after, ok := strings.Cut(text, cause.Error()); ok {
			if before != "\n" {
				before = Line(before)
			}
			message.WriteString(before + Error(cause))
			text = after
		}
	}
	return message.String() + Line(text)
}

// JSON returns a writer for whole JSON values. It escapes the control characters beyond ASCII's first 32,
// which encoders leave alone and terminals obey.
func JSON(out io.Writer) io.Writer { return jsonWriter{out} }

type jsonWriter struct{ out io.Writer }

func (w jsonWriter) Write(p []byte) (int, error) {
	escaped := make([]byte, 0, len(p))
	for _, r := range string(p) {
		if r < ' ' || unicode.IsGraphic(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	_, err := w.out.Write(escaped)
	return len(p), err
}
