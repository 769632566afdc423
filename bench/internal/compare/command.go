package compare

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// Command judges the files that match, in place of their bytes.
type Command struct {
	Pattern
	script string // for sh, which has the paths as arguments and so never reads them as commands
}

var (
	// The pattern ends at the first colon that is not in brackets or after a backslash.
	withCommand = regexp.MustCompile(`(?s)^((?:\\.|\[[^]]*\]|[^:[\\])*):\s*(\S.*)$`)
	quotedOrAB  = regexp.MustCompile(`(?s)\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{[ab]\}`)
	programName = regexp.MustCompile(`^[\w./+-]+(\s|$)`)
	arguments   = map[string]string{"{a}": `"${1}"`, "{b}": `"${2}"`}
)

// ParseCommand reads GLOB:CMD.
func ParseCommand(text string) (c Command, err error) {
	parts := withCommand.FindStringSubmatch(text)
	if parts == nil {
		return c, errors.New("give GLOB:CMD, such as '*.h5:h5diff {a} {b}'")
	}
	c.Pattern, err = newPattern(text, parts[1])
	c.script = quotedOrAB.ReplaceAllStringFunc(parts[2], func(token string) string {
		if argument, ok := arguments[strings.Trim(token, `'"`)]; ok {
			return argument
		}
		// Such a string may be a program for another shell, in which a file's name must not land.
		if strings.Contains(token, "{a}") || strings.Contains(token, "{b}") {
			err = fmt.Errorf(`{a} and {b} cannot be part of the quoted string %s: pass them as arguments, or write "$1" and "$2"`, token)
		}
		return token
	})
	return c, err
}

// Check finds a mistyped command before any time is spent on runs.
func (c Command) Check(ctx context.Context) error {
	if out, err := exec.CommandContext(ctx, "sh", "-nc", c.script).CombinedOutput(); err != nil {
		return fmt.Errorf("%w%s", err, firstLine(out))
	}
	program := strings.TrimSpace(programName.FindString(c.script))
	if program != "" && exec.CommandContext(ctx, "sh", "-c", `command -v -- "$1"`, "sh", program).Run() != nil {
		return fmt.Errorf("there is no program %s", program)
	}
	return nil
}

// judge has a command compare the reference's file with another.
func (c *comparison) judge(ctx context.Context, command Command, name, other string) error {
	var out head
	cmd := exec.CommandContext(ctx, "sh", "-c", command.script, "sh", c.path(name), other)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &out, &out, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	err := cmd.Run()
	c.Judged++
	if _, failed := errors.AsType[*exec.ExitError](err); failed && ctx.Err() == nil {
		return c.differ(name, "--compare: %v%s", err, firstLine(out))
	}
	return cmp.Or(context.Cause(ctx), err)
}

// judgeCopy is judge for a block, which is in no file of its own until it is copied out.
func (c *comparison) judgeCopy(ctx context.Context, command Command, name string, block io.Reader) error {
	dir, err := os.MkdirTemp(filepath.Dir(c.other.Dir), "block-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	file, err := os.Create(filepath.Join(dir, filepath.Base(name)))
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, block, c.a) // the file itself would choose a small buffer
	if err = errors.Join(err, file.Close()); err != nil {
		return err
	}
	return c.judge(ctx, command, name, file.Name())
}

// head keeps the start of an output, since a tool may list every number that differs.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), 200-len(*h))]...)
	return len(p), nil
}

func firstLine(out []byte) string {
	if line, _, _ := bytes.Cut(bytes.TrimSpace(out), []byte("\n")); len(line) > 0 {
		return ": " + string(line)
	}
	return ""
}
