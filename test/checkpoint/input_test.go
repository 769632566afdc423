package checkpoint

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func write(t testing.TB, path, text string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), 0o644))
}

func numbered(format string, n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func TestInputPastALimitIsRefused(t *testing.T) {
	// Processor time stands for the wait, which would depend on the machine's load.
	refused := func(t *testing.T, status int, args ...string) {
		cmd := exec.Command("sh", append([]string{"-c", `ulimit -v 4000000; ulimit -t 10; exec "$@"`, "sh", jobtest.PlainBinary(t)}, args...)...)
		cmd.Env = jobtest.Env()
		r := jobtest.Spawn(t, cmd).Wait()
		if out := r.Stdout + r.Stderr; r.Code != status || !regexp.MustCompile("limit|maximum").MatchString(out) || len(out) > 2000 {
			t.Errorf("status %d: %.2000s", r.Code, out)
		}
		t.Logf("%s took %v of processor time", args[0], cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
	}
	many := func(blocks, file string) string { return numbered(rule(blocks, file, "4", "2", 1), 256) }
	crowded, long := strings.Repeat("{a}", 120), strings.Repeat("a", 480)
	parts := func(keys, part string) string {
		return "[[array]]\nblocks = 'b.{rank}'\nfile = 'all'\norder = 'c'\nrank_order = 'c'\n" + keys + "\npart = [" + strings.Repeat(part+",", 1000) + "]"
	}
	for name, text := range map[string]string{
		"parts' cuts":  parts("grid = 1000000\ncuts = [["+strings.Repeat("1,", 1e6)+"]]", "{global = 1000000, element = 1}"),
		"parts' dtype": parts("grid = 1\ndtype = 'f8"+strings.Repeat(" ", 4e6)+"'", "{}"),
		"deep lists":   "passthrough = " + strings.Repeat("[", 2e6) + strings.Repeat("]", 2e6),
		"keys":         numbered("k%d=1\n", 300_000),
		"inline keys":  "a={" + numbered("k%d=1,", 300_000) + "z=1}",
		"tables":       numbered("[t%d]\n", 300_000),
		"placeholders": many(crowded+".%[1]d.{rank}", crowded+".%[1]d.lat"),
		"alike":        many("{a}"+long+"%[1]d.{rank}", "{a}"+long+"%[1]d.{a}"),
		"nested":       "passthrough = '" + strings.Repeat("{", 1e6) + strings.Repeat("}", 1e6) + "'",
		"choices":      "passthrough = '" + strings.Repeat("{1,?}", 30) + "x'",
		"variables":    "passthrough = '" + strings.Repeat("${PATH}", 550_000) + "'",
	} {
		t.Run(name, func(t *testing.T) {
			refused(t, 2, "convert", "join", t.TempDir(), t.TempDir(), "--rules", rulesFile(t, text))
		})
	}
	dir := t.TempDir()
	refused(t, 2, "check", dir, "--latest", strings.Repeat("{a,b}", 30))
	write(t, dir+"/a", "x")
	write(t, dir+"/a.json", `{"format": "lexfs-array", "version": 1, "prefixes": [`+strings.Repeat(`"",`, 80e6)+`""]}`)
	refused(t, 1, "check", dir)
}

// onTerminal returns all that a command shows on a terminal.
func onTerminal(t *testing.T, args ...string) string {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	defer master.Close()
	must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	cmd := jobtest.Command(t, args...)
	cmd.Stdout, cmd.Stderr = terminal, terminal
	must(t, cmd.Start())
	must(t, terminal.Close())
	shown, _ := io.ReadAll(master) // it ends with EIO
	_ = cmd.Wait()                 // some of the commands fail
	return string(shown)
}

func TestNamesCannotActOnATerminal(t *testing.T) {
	const step = "1\x1b]0;title\a\u009b2J\nforged"
	dir, out, rules := t.TempDir(), t.TempDir(), rulesFile(t, rule("c.{step}.{rank}", "c.{step}.lat", "4", "2", 1))
	safe := func(args ...string) {
		t.Helper()
		shown := []string{onTerminal(t, args...)}
		if args[len(args)-1] != "c.*" { // --latest gives a script the name as it is
			r := jobtest.Lexfs(t, args...)
			shown = append(shown, r.Stdout+r.Stderr)
		}
		for _, text := range shown {
			if !strings.Contains(text, `\nforged`) || strings.Contains(text, "\nforged") || strings.Contains(text, "\x1b]") || strings.ContainsAny(text, "\a\u009b") {
				t.Errorf("%q showed %q", args, text)
			}
		}
	}
	write(t, dir+"/c."+step+".0", "ab")
	safe("convert", "join", dir, out, "--rules", rules)
	write(t, dir+"/c."+step+".1", "cd")
	safe("convert", "join", dir, out, "--rules", rules)
	safe("convert", "split", out, dir, "--rules", rules)
	safe("check", out)
	safe("check", out, "--json")
	safe("check", out, "--latest", "c.*")
	must(t, os.Remove(out+"/c."+step+".lat"))
	safe("check", out)
	safe("check", out+"/"+step)
	safe("run", mountableDir(t), "--memory", "64MiB", "--rules", rules, "--", "sh", "-c", `printf ab > "$LEXFS_DIR/c.$0.0"`, step)
}

func TestCheckpointsThroughAMountNeverShareAFile(t *testing.T) {
	dir := mountableDir(t)
	run := func(rules, script string) jobtest.Result {
		return jobtest.Lexfs(t, "run", dir, "--local-nodes", "2", "--memory", "64MiB", "--rules", rulesFile(t, rules), "--", "sh", "-c", `cd "$LEXFS_DIR/0"; `+script)
	}
	r := run(rule("d{step}{rank:04}", "d{step}.lat", "4", "2", 1), "printf aa > d100000; printf bb > ../1/d100001; printf cc > d1000000; printf dd > ../1/d1000001")
	if r.Code != 0 || string(read(t, dir, "d10.lat")) != "aabb" || string(read(t, dir, "d100.lat")) != "ccdd" {
		t.Errorf("steps 10 and 100: %+v", r)
	}
	r = run(rule("a.{step}.{rank}", "out.{step}.lat", "2", "1", 1)+rule("b.{rank}", "out.final.lat", "2", "1", 1), "true")
	if r.Code != 2 || !strings.Contains(r.Stderr, "overlaps") {
		t.Errorf("two rules with one file: %+v", r)
	}
	r = run(rule("{a}-{b}.{rank}", "{a}{b}.lat", "2", "1", 1), "printf aa > 1-23.0; printf bb > ../1/12-3.0; true")
	if r.Code != 1 || !strings.Contains(r.Stderr, "other blocks") || string(read(t, dir, "123.lat")) != "aa" {
		t.Errorf("two sets of values with one file: %+v", r)
	}
}
