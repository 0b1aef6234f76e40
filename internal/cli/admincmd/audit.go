package admincmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// findLogs connects to each replica, or to the one that is named. The connections last as long as the command.
func findLogs(cmd *cobra.Command, first pb.AdminServiceClient, only string) (history.Logs, error) {
	config, err := loadConfig(cmd)
	if err != nil {
		return nil, err
	}
	return history.Find(cmd.Context(), first, func(ctx context.Context, name, address string) (pb.AdminServiceClient, error) {
		restConfig, err := config.besideServer(cmd)
		if err != nil {
			return nil, err
		}
		conn, err := adminconn.Replica(ctx, restConfig, config.Namespace, name, address)
		return pb.NewAdminServiceClient(conn), err
	}, only)
}

// A moment is a flag for a time.
type moment struct {
	time.Time
	// isTimeOfDay is set if it was given with no date.
	isTimeOfDay bool
}

func (m *moment) Set(value string) (err error) {
	m.Time, err = text.ParseMoment(value, time.Now())
	m.isTimeOfDay = strings.IndexByte(value, ':') < len("00:") && strings.Contains(value, ":")
	return err
}

func (m *moment) String() string {
	if m.IsZero() {
		return ""
	}
	return text.Time(m.Time)
}

func (*moment) Type() string { return "time" }

func (m *moment) timestamp() *timestamppb.Timestamp {
	if m.IsZero() {
		return nil
	}
	return timestamppb.New(m.Time)
}

// checkSubject refuses here what each replica would.
func checkSubject(given string) error {
	if _, err := netip.ParseAddr(given); err != nil && !machine.ValidName(strings.ToLower(given)) {
		return fmt.Errorf("%q is not a node's name, a machine's ID or an IP address", given)
	}
	return nil
}

// listEnd follows the records of `audit list`.
type listEnd struct {
	Logs history.Logs `json:"logs"`
	// Damaged counts the lines that were left out because they are not JSON.
	Damaged int `json:"damaged"`
}

// Print leaves the table as the only output. What it lacks goes to stderr.
func (listEnd) Print(*term.Page) {}

func auditList() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Short: "List what all replicas issued, refused and changed, oldest first",
		Long: "List what all replicas issued, refused and changed, oldest first.\n\n" +
			"A time is in UTC, such as 03:12, 2026-01-02 or 2026-01-02T03:12:00Z, or is that long ago, such as 24h.\n" +
			"If a replica's log cannot be read, or has a gap that could matter, it lists the rest, says so, and exits 1.",
	}
	request := &pb.ReadAuditRequest{}
	flags := cmd.Flags()
	output := term.AddOutput(cmd)
	var since, until moment
	flags.StringSliceVar(&request.Nodes, "node", nil, "only records about these node names, machines' IDs or addresses")
	flags.Var(&since, "since", "only records from this time on")
	flags.Var(&until, "until", "only records up to this time")
	flags.StringSliceVar(&request.Events, "event", nil, fmt.Sprint("only these events, of ", audit.Events()))
	flags.BoolVar(&request.Valid, "valid", false, "only certificates that have not expired")
	only := flags.String("replica", "", "only this replica's log")
	cmd.Args = cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error {
		var problems []error
		for _, node := range request.GetNodes() {
			problems = append(problems, checkSubject(node))
		}
		for _, event := range request.GetEvents() {
			if !slices.Contains(audit.Events(), audit.Event(event)) {
				problems = append(problems, fmt.Errorf("--event %q is not one of %v", event, audit.Events()))
			}
		}
		if (flags.Changed("node") && len(request.GetNodes()) == 0) || (flags.Changed("event") && len(request.GetEvents()) == 0) {
			problems = append(problems, errors.New("--node and --event need a value"))
		}
		if until.isTimeOfDay && until.Before(since.Time) {
			until.Time = until.AddDate(0, 0, 1) // it is still to come today
		}
		if !until.IsZero() && until.Before(since.Time) {
			problems = append(problems, fmt.Errorf("--until %s is before --since %s", &until, &since))
		}
		return errors.Join(problems...)
	})
	cmd.RunE = withAdmin(func(cmd *cobra.Command, _ []string, admin pb.AdminServiceClient) error {
		logs, err := findLogs(cmd, admin, *only)
		if err != nil {
			return err
		}
		request.Since, request.Until = since.timestamp(), until.timestamp()
		return listRecords(cmd, logs, request, output)
	})
	return cmd
}

func listRecords(cmd *cobra.Command, logs history.Logs, request *pb.ReadAuditRequest, output *term.Output) error {
	stream, found := output.Stream(cmd.OutOrStdout(), "records", history.Header()...), false
	damaged, err := logs.Read(cmd.Context(), request, func(line []byte) error {
		found = true
		return stream.Add(line, func() []string { return history.Cells(history.Decode(line)) })
	})
	if err = cmp.Or(err, stream.End(listEnd{Logs: logs, Damaged: damaged})); err != nil {
		return err
	}
	notes := term.NewProgress(cmd.ErrOrStderr())
	if !found {
		notes.Notef("No record matches.")
	}
	if damaged > 0 {
		notes.Notef("Left out %s that a crash cut short, or that someone edited. `kubelet-ca audit verify` says which.", text.Count(damaged, "line"))
	}
	for _, caveat := range logs.Caveats() {
		notes.Notef("%s", caveat)
	}
	if !logs.Complete() {
		return term.ErrReported
	}
	return nil
}

func auditAcceptLoss() *cobra.Command {
	cmd := &cobra.Command{
		Use: "accept-loss REPLICA", Short: "Accept that a replica's records are gone, as after its host was replaced",
		Long: "Accept that a replica's records are gone, as after its host was replaced.\n\n" +
			"If the replica is running, this covers the records that its log lacks now. If not, it covers its whole log.\n" +
			"The acceptance is itself recorded. `audit list` and `audit verify` still mention the loss, but no longer fail for it.",
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
			if args[0] == "" {
				return errors.New("name a replica")
			}
			return nil
		}),
	}
	return changing(cmd, false, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		logs, err := findLogs(cmd, admin, args[0])
		if err != nil {
			return nil, err
		}
		plan, err := logs[0].AcceptLoss(ctx, admin, options)
		return reportOf(plan), err
	})
}

func auditVerify() *cobra.Command {
	cmd := &cobra.Command{
		Use: "verify [FILE...]", Short: "Check that no record was edited, removed, reordered or cut off",
		Long: "Check that no record was edited, removed, reordered or cut off.\n\n" +
			"Each replica checks its own log, and compares its end with the head that the cluster keeps.\n" +
			"With files, in any order, it needs no server. It exits 1 if it finds a problem, or cannot check a log.",
	}
	request := &pb.VerifyAuditRequest{}
	flags := cmd.Flags()
	output := term.AddOutput(cmd)
	var since moment
	flags.Var(&since, "since", "pass over what went wrong before this time, such as old files that were deleted")
	flags.StringSliceVar(&request.Heads, "head", nil, "a head from an earlier run, which the log must still hold; with files or --replica")
	only := flags.String("replica", "", "only this replica's log")
	var heads []audit.Head
	cmd.Args = func(_ *cobra.Command, files []string) error {
		heads = make([]audit.Head, len(request.GetHeads()))
		for i, head := range request.GetHeads() {
			if err := heads[i].UnmarshalText([]byte(head)); err != nil {
				return err
			}
		}
		switch {
		case len(files) > 0 && *only != "":
			return errors.New("give files or --replica, not both")
		case flags.Changed("head") && (len(heads) == 0 || (len(files) == 0 && *only == "")):
			return errors.New("--head needs a value, and the files or the --replica that it is for")
		case since.After(time.Now()):
			return errors.New("--since is in the future, so nothing would be checked")
		}
		return nil
	}
	onServers := withAdmin(func(cmd *cobra.Command, _ []string, admin pb.AdminServiceClient) error {
		logs, err := findLogs(cmd, admin, *only)
		if err != nil {
			return err
		}
		request.Since = since.timestamp()
		report := logs.Verify(cmd.Context(), request)
		return output.WriteVerdict(cmd.OutOrStdout(), report, report.Good())
	})
	cmd.RunE = func(cmd *cobra.Command, files []string) error {
		if len(files) == 0 {
			return onServers(cmd, nil)
		}
		report, err := history.VerifyFiles(cmd.Context(), files, since.Time, heads)
		if err != nil {
			return err
		}
		return output.WriteVerdict(cmd.OutOrStdout(), report, report.Good())
	}
	return cmd
}
