import hashlib
import secrets
from functools import wraps

from django.core.exceptions import PermissionDenied
from django.forms import modelform_factory
from django.http import Http404, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from tenuto import InputError, Run, RunNotFound, budgets, runs

from .agents import assistant
from .models import Customer

SignupForm = modelform_factory(Customer, fields=["name", "api_key", "plan", "monthly_usd"])


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def authenticated(view):
    """Pass the view the customer whose bearer token the request has."""

    @wraps(view)
    def wrapper(request, **kwargs):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        customer = Customer.objects.filter(token_hash=hashed(token)).first()
        if customer is None or (customer.is_leaving and request.method != "DELETE"):
            raise PermissionDenied
        try:
            return view(request, customer, **kwargs)
        except RunNotFound:
            raise Http404 from None
        except InputError as error:
            return JsonResponse({"error": str(error)}, status=400)

    return wrapper


def own_run(customer: Customer, run_id: str) -> Run:
    run = runs.load_sync(run_id)
    if run.metadata.get("customer") != customer.pk:
        raise RunNotFound
    return run


def describe(run: Run) -> dict[str, object]:
    return {
        "id": run.id,
        "status": run.status,
        "answer": run.output if run.status == "completed" else None,
        "error": run.error,
        "waits": [{"id": w.id, "tool": w.name, "arguments": w.arguments} for w in run.waits],
    }


@require_POST
def signup(request):
    token = secrets.token_urlsafe()
    form = SignupForm(request.POST, instance=Customer(token_hash=hashed(token)))
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    form.save()
    return HttpResponse(token, "text/plain")


@require_POST
@authenticated
def add_ticket(request, customer):
    return JsonResponse({"id": customer.tickets.create(text=request.POST["text"]).pk})


@require_POST
@authenticated
def send_message(request, customer):
    run = assistant.start_sync(
        request.POST["text"],
        conversation=f"customer:{customer.pk}:{request.POST['thread']}",
        metadata=customer.metadata,
        budget=[0.25, customer.budget],
    )
    return JsonResponse(describe(run))


@require_GET
@authenticated
def list_runs(request, customer):
    latest = runs.list_sync(metadata=customer.metadata)
    return JsonResponse(
        {"runs": [{"id": r.id, "name": r.name, "status": r.status} for r in latest]}
    )


@require_GET
@authenticated
def show_run(request, customer, run_id):
    return JsonResponse(describe(own_run(customer, run_id)))


@require_POST
@authenticated
def approve(request, customer, run_id):
    run = own_run(customer, run_id).approve_sync(request.POST["wait"], by=customer.name)
    return JsonResponse(describe(run))


@require_http_methods(["GET", "DELETE"])
@authenticated
def account(request, customer):
    if request.method == "GET":
        days = budgets.costs_sync("day", metadata=customer.metadata)
        return JsonResponse({"usd_by_day": {day.label: day.cost for day in days}})
    customer.erase()
    return HttpResponse(status=204)


urlpatterns = [
    path("signup", signup),
    path("account", account),
    path("tickets", add_ticket),
    path("messages", send_message),
    path("runs", list_runs),
    path("runs/<run_id>", show_run),
    path("runs/<run_id>/approve", approve),
]
