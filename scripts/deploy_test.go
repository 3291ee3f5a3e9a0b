package scripts_test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

func TestEachAlertFiresWhenItShould(t *testing.T) {
	f := newFolder(t).in("millrace/deploy")
	need(t, "promtool")
	assert.Contains(t, f.run("promtool test rules alerts_test.yml"), "SUCCESS")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(f.read("alerts.yml"), -1) {
		assert.Contains(t, f.read("alerts_test.yml"), "- alertname: "+alert[1]+"\n")
	}
}

func need(t *testing.T, program string) {
	if _, err := exec.LookPath(program); err != nil {
		testenv.Need(t, fmt.Errorf("%s is %w", program, embedded.ErrNotInstalled))
	}
}

func TestEveryQueryOfTheDashboardFindsTheSamplesFigures(t *testing.T) {
	f := newFolder(t)
	need(t, "prometheus")
	f.run("cp millrace/deploy/{alerts,prometheus}.yml . && cd millrace && go build -o " + f.in("sample").path)
	sample := f.with("ADMIN_TOKEN=admin", "METRICS_TOKEN=scraper").start("./sample dev --broker sql")
	f.write("metrics-token", "scraper\n")
	f.edit("prometheus.yml", "127.0.0.1:8081", strings.TrimPrefix(sample.admin, "http://"))
	f.edit("prometheus.yml", "30s", "1s")
	addr := embedded.FreeAddr()
	f.launch("prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address "+addr, "ready to receive")

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(f.read("millrace/deploy/dashboard.json")), &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	f.await("curl http://"+addr+"/api/v1/label/job/values?match[]=millrace_dependency_up -g", `"millrace"`)
	order := `curl ` + sample.api + `/orders -H "Idempotency-Key: $RANDOM" -d '{"walletId":"w","amount":1}'`
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			query := strings.NewReplacer("$job", "millrace", "$__rate_interval", "1m").Replace(target.Expr)
			f.with("QUERY="+query).await(order+`; curl http://`+addr+`/api/v1/query --data-urlencode "query=$QUERY"`, `"value":\[[\d.]+,"\d`)
		}
	}
}

// No pod runs here, but the server judges a Deployment's and a Job's pods as it would judge those.
func TestKubernetesAcceptsTheManifestsUnderTheRestrictedPolicy(t *testing.T) {
	f := newFolder(t)
	if _, err := exec.LookPath("kube-apiserver"); err != nil {
		t.Skip("kube-apiserver, kubectl and etcd are not installed")
	}
	etcd, api := embedded.FreeAddr(), embedded.FreeAddr()
	_, port, _ := strings.Cut(api, ":")
	f.run(`
		millrace/scripts/new.sh --bare example.com/acme/order_desk service
		openssl genrsa -out accounts.key 2048
		echo token,admin,1,system:masters >tokens.csv`)
	f.launch(fmt.Sprintf("etcd --listen-client-urls http://%s --advertise-client-urls http://%[1]s --listen-peer-urls http://%s",
		etcd, embedded.FreeAddr()), "ready to serve")
	f.launch(`kube-apiserver --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none --secure-port `+port+`\
		--etcd-servers http://`+etcd+` --cert-dir certs --token-auth-file tokens.csv --service-cluster-ip-range 10.0.0.0/24 \
		--service-account-issuer https://kubernetes.test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key`,
		"Serving securely")
	kubectl := "kubectl --server https://" + api + " --certificate-authority " + f.in("certs/apiserver.crt").path +
		" --token token --cache-dir " + f.in("cache").path + " --warnings-as-errors --namespace shop "
	f.await(kubectl+"create namespace shop", "created")
	f.run(kubectl + "label namespace shop pod-security.kubernetes.io/{enforce,warn}=restricted")

	f = f.in("service")
	assert.Equal(t, "job.batch/order-desk-migrate created\n", f.run(kubectl+"apply -k deploy/kubernetes -l step=migrate"))
	assert.Equal(t, "job.batch/order-desk-check created\n", f.run(kubectl+"apply -k deploy/kubernetes -l step=check"))
	assert.Regexp(t, `(?s)^service/order-desk created.*deployment.*poddisruptionbudget`, f.run(kubectl+"apply -k deploy/kubernetes -l step=serve"))
	f.edit("deploy/kubernetes/service.yaml", "runAsNonRoot: true", "runAsNonRoot: false")
	assert.Contains(t, f.fail(kubectl+"apply -k deploy/kubernetes -l step=serve"), `violate PodSecurity "restricted`)
}
