package ab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lexfs/lexfs/internal/exit"
)

// findInputs expands patterns to absolute paths, whose last elements all differ.
func findInputs(patterns []string) (inputs []string, err error) {
	named := map[string]string{}
	for _, pattern := range patterns {
		matches := []string{pattern}
		if _, err := os.Stat(pattern); err != nil { // a name with brackets in it may be just a name
			if matches, err = doublestar.FilepathGlob(pattern); len(matches) == 0 {
				return nil, exit.Errorf(exit.Usage, "--input %s: %w", pattern, cmp.Or(err, errors.New("no such file")))
			}
		}
		for _, match := range matches {
			path, err := filepath.Abs(match)
			if err != nil {
				return nil, err
			}
			switch name := filepath.Base(path); named[name] {
			case "":
				named[name], inputs = path, append(inputs, path)
			case path:
			default:
				return nil, exit.Errorf(exit.Usage, "--input: %s and %s would both be copied to %s; give their directories instead", named[name], path, name)
			}
		}
	}
	return inputs, nil
}

// anchor keeps a command line working from another directory: a relative path to a program becomes
// absolute, unless the inputs bring that program in.
func anchor(command, inputs []string) ([]string, error) {
	argv := slices.Clone(command)
	for i, word := range argv {
		top, _, _ := strings.Cut(filepath.Clean(word), "/")
		relative := strings.Contains(word, "/") && !filepath.IsAbs(word)
		if relative && slices.ContainsFunc(inputs, func(path string) bool { return filepath.Base(path) == top }) {
			continue
		}
		path, err := exec.LookPath(word)
		switch {
		case i == 0 && err != nil:
			return nil, exit.Errorf(exit.Usage, "cannot run the job: %w", err)
		case relative && err == nil:
			if argv[i], err = filepath.Abs(path); err != nil {
				return nil, err
			}
		}
	}
	return argv, nil
}

// copyInputs does what `cp -RLp inputs... dir` would, but never descends into scratch.
func copyInputs(ctx context.Context, inputs []string, dir, scratch string) error {
	skip, err := os.Stat(scratch)
	if err != nil {
		return err
	}
	for _, from := range inputs {
		if err := copyTree(ctx, from, filepath.Join(dir, filepath.Base(from)), []fs.FileInfo{skip}); err != nil {
			return err
		}
	}
	return nil
}

// copyTree follows links, so that no run can write through one to the user's own files. It leaves out
// the directories in skip, to which it adds those above it.
func copyTree(ctx context.Context, from, to string, skip []fs.FileInfo) error {
	info, err := os.Stat(from)
	switch {
	case err != nil || ctx.Err() != nil:
		return cmp.Or(err, ctx.Err())
	case info.Mode().IsRegular():
		return copyFile(from, to, info)
	case !info.IsDir():
		return fmt.Errorf("%s is neither a file nor a directory", from)
	case slices.ContainsFunc(skip, func(dir fs.FileInfo) bool { return os.SameFile(dir, info) }):
		return nil
	}
	entries, err := os.ReadDir(from)
	if err = cmp.Or(err, os.Mkdir(to, info.Mode().Perm()|0o700)); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := copyTree(ctx, filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name()), append(skip, info)); err != nil {
			return err
		}
	}
	return nil
}

func copyFile(from, to string, info fs.FileInfo) error {
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Close(), os.Chtimes(to, info.ModTime(), info.ModTime()))
}
